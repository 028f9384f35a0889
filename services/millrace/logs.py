"""How services write their log: as text, or as JSON that says which job, step and group."""

import json
import logging
from datetime import UTC, datetime

TEXT = logging.Formatter("%(asctime)s %(levelname)s %(message)s")

# What the process is working on. A line about one group passes `extra={"group": NUMBER}`.
context: dict[str, object] = {"service": None, "job": None, "step": None}


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "message": super().format(record),
        }
        return json.dumps(line | context | {"group": getattr(record, "group", None)})


def configure(service: str, as_json: bool) -> None:
    context["service"] = service
    (handler := logging.StreamHandler()).setFormatter(JsonLines() if as_json else TEXT)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("millrace").setLevel(logging.INFO)
