"""The Compose files, as Compose itself resolves them."""

import json
import os
import re
import tempfile
from pathlib import Path

from tests.deploy.local import Container
from tests.deploy.tools import ROOT, run, tool


def example(heading):
    """The paragraph of .env.example that starts so, uncommented."""
    paragraphs = (ROOT / ".env.example").read_text().split("\n\n")
    (found,) = (each for each in paragraphs if each.startswith(f"# {heading}"))
    return re.sub(r"^#(?=\w)", "", found, flags=re.M) + "\n"


def resolve(dotenv="", rollout_env=None):
    """In a checkout that has this .env, and whatever else is in ours."""
    with tempfile.TemporaryDirectory() as name:
        for path in (*ROOT.glob("docker-compose*.yaml"), ROOT / "deploy"):
            (Path(name) / path.name).symlink_to(path)
        (Path(name) / ".env").write_text(dotenv)
        if rollout_env:
            (Path(name) / ".env.rollout").write_text(rollout_env)
        command = tool("docker-compose"), "config", "--format", "json"
        done = run(*command, cwd=name, env={"PATH": os.defpath, "HOME": name})
    assert not done.stderr
    return json.loads(done.stdout.replace(name, str(ROOT)).replace("$$", "$"))["services"]


def started(services):
    return {name: service for name, service in services.items() if service.get("scale", 1)}


def containers(services, volumes):
    """Named volumes become folders in `volumes`."""
    for name, service in services.items():
        mounts = {each["target"]: volumes / each["source"] for each in service["volumes"]}
        for source in (source for source in mounts.values() if source.parent == volumes):
            source.mkdir(parents=True, exist_ok=True)
        image = service.get("image") or service["build"]["target"]
        entrypoint = service["entrypoint"] or ["prometheus"] * image.startswith("prom/")
        env = {k: v for k, v in service.get("environment", {}).items() if v is not None}
        yield Container(name, image, entrypoint + (service["command"] or []), env, mounts, [name])
