"""Writes the dashboards that Compose and the chart provision: python -m deploy.grafana.generate"""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.grafana import pipeline, training
from deploy.grafana.panels import board

# A chart can read only what is inside it, so Compose mounts them from there too.
FOLDER = Path(__file__).parents[1] / "helm/millrace/files/dashboards"


def dashboards() -> dict[str, str]:
    """Each file's name with its text."""
    encoder = JSONEncoder(sort_keys=True, indent=1)
    return {
        f"{name.lower()}.json": encoder.encode(board(name, panels)) + "\n"
        for name, panels in (("Training", training.panels()), ("Pipeline", pipeline.panels()))
    }


if __name__ == "__main__":
    for name, text in dashboards().items():
        (FOLDER / name).write_text(text)
