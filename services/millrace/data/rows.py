"""Rows of a JSON Lines file, checked as they are read and otherwise left as written."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from millrace.errors import Refusal

MAX_ROW_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Row:
    source: str
    line: int
    offset: int
    json: str
    prompt: str | list[dict[str, Any]]
    agent: str

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}"


def read_rows(
    source: str, path: Path, agent: str | None = None, offset: int = 0, line: int = 1
) -> Iterator[Row]:
    """Yields rows from a byte offset on. `agent` is for those that name none."""
    empty = True
    with path.open("rb") as file:
        file.seek(offset)
        while raw := file.readline(MAX_ROW_BYTES + 1):
            try:
                if len(raw) > MAX_ROW_BYTES:
                    raise ValueError(f"a row may have at most {MAX_ROW_BYTES // 2**20} MiB")
                if text := raw.decode("utf-8-sig").strip():
                    empty = False
                    yield Row(source, line, offset, text, *_parse(text, agent))
            except UnicodeDecodeError:
                raise Refusal(
                    f"{source}, line {line}: not UTF-8; data must be JSON Lines"
                ) from None
            except ValueError as error:
                raise Refusal(f"{source}, line {line}: {error}") from None
            offset, line = offset + len(raw), line + 1
    if empty:
        raise Refusal(f"{source} has no rows")


class RowFile:
    """Random access to the rows of a file, at 16 bytes of memory a row."""

    def __init__(self, source: str, path: Path, agent: str | None) -> None:
        self._where = source, path, agent
        self._offsets, self._lines = array("q"), array("q")
        self.agents: set[str] = set()
        for row in read_rows(*self._where):
            self._offsets.append(row.offset)
            self._lines.append(row.line)
            self.agents.add(row.agent)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Row:
        return next(read_rows(*self._where, self._offsets[index], self._lines[index]))


def _parse(text: str, agent: str | None) -> tuple[str | list[dict[str, Any]], str]:
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"not JSON ({fault}); each line must hold one whole object") from None
    except RecursionError:
        raise ValueError("the row is nested too deeply") from None
    if not isinstance(record, dict):
        raise ValueError(f"each line must hold one JSON object, not a {type(record).__name__}")
    if "prompt" not in record:
        raise ValueError(f"field 'prompt' is missing; the row has {list(record)!r:.200}")
    _check_prompt(record["prompt"])
    for key in record:
        if key != "agent" and key.strip().lower() == "agent" and "agent" not in record:
            raise ValueError(f"field {key!r} would be ignored; name it 'agent'")
    own = record.get("agent")
    if own is not None and not (isinstance(own, str) and own):
        raise ValueError(f"field 'agent' must be a name, not {own!r:.80}")
    return record["prompt"], own or agent or "default"


def _check_prompt(prompt: object) -> None:
    if not prompt or not isinstance(prompt, str | list):
        raise ValueError(f"field 'prompt' must be text or a list of messages, not {prompt!r:.80}")
    for index, message in enumerate(prompt if isinstance(prompt, list) else ()):
        place = f"field 'prompt[{index}]"
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"{place}' must be a message with a 'role' and a 'content'")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise ValueError(f"{place}.content' must be text, not {message.get('content')!r:.80}")
