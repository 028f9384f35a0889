"""Reading what a job has produced, while it may still be running."""

import asyncio
import json
import tarfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from fastapi.sse import ServerSentEvent

from millrace.job.folder import JobFolder

_EVENTS = {"evals.jsonl": "eval", "metrics.jsonl": "step"}


def whole_lines(path: Path, offset: int = 0) -> bytes:
    """From `offset` up to the last line that has been written in full."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            text = file.read()
    except FileNotFoundError:
        return b""
    return text[: text.rfind(b"\n") + 1]


def as_json_array(path: Path) -> bytes:
    return b"[" + b",".join(whole_lines(path).splitlines()) + b"]"


async def events(folder: JobFolder) -> AsyncIterator[ServerSentEvent]:
    """Every step and evaluation so far, then each as it comes, until the job ends."""
    offsets, attempt, sent = dict.fromkeys(_EVENTS, 0), None, None
    while True:
        # Read first, so that no line written before the job ended is missed.
        status = folder.status()
        if status.attempt != attempt:
            offsets, attempt = dict.fromkeys(_EVENTS, 0), status.attempt
        found = []
        # A queued job's histories may hold steps that its next attempt will cut away.
        for name, event in _EVENTS.items() if status.state != "queued" else ():
            text = whole_lines(folder.path / name, offsets[name])
            offsets[name] += len(text)
            found += [(line, event) for line in text.splitlines()]
        if folder.status().attempt != attempt:
            continue
        lines = [(json.loads(line), event) for line, event in found]
        for line, event in sorted(lines, key=lambda each: (each[0]["step"], each[1] == "eval")):
            yield ServerSentEvent(event=event, data=line)
        if status != sent:
            yield ServerSentEvent(event="status", data=(sent := status))
        if status.ended:
            return
        await asyncio.sleep(0.2)


def as_tar(folder: Path) -> Iterator[bytes]:
    """The folder's files, streamed. `tarfile` alone would hold each whole in memory."""
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        member = tarfile.TarInfo(path.relative_to(folder).as_posix())
        member.size, member.mtime = path.stat().st_size, round(path.stat().st_mtime)
        yield member.tobuf()
        with path.open("rb") as file:
            while chunk := file.read(2**20):
                yield chunk
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
