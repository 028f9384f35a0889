"""Reading what a job has produced, while it may still be running."""

import asyncio
import json
import os
import tarfile
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from fastapi.sse import ServerSentEvent

from millrace.api.overview import Overview
from millrace.job.folder import JobFolder

_CHUNK_BYTES = 2**22
_EVENTS = {"evals.jsonl": "eval", "metrics.jsonl": "step"}


def whole_lines(path: Path, offset: int = 0) -> bytes:
    """From `offset` up to the last line that has been written in full, a few MiB at a time."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            text = file.read(_CHUNK_BYTES) + file.readline()
    except FileNotFoundError:
        return b""
    return text[: text.rfind(b"\n") + 1]


def as_json_array(path: Path) -> Iterator[bytes]:
    yield b"["
    for index, text in enumerate(_in_pieces(path)):
        yield b"," * bool(index) + text[:-1].replace(b"\n", b",")
    yield b"]"


def all_logs(folder: JobFolder) -> Iterator[bytes]:
    for path in sorted(folder.path.glob("logs/*.log")):
        yield f"== {path.stem} ==\n".encode()
        yield from _in_pieces(path)


def _in_pieces(path: Path) -> Iterator[bytes]:
    offset = 0
    while text := whole_lines(path, offset):
        offset += len(text)
        yield text


async def events(folder: JobFolder, overview: Overview) -> AsyncIterator[ServerSentEvent]:
    """Every step and evaluation so far, then each as it comes, until the job ends."""
    offsets, attempt, sent = dict.fromkeys(_EVENTS, 0), None, None
    while folder.holds_job:
        # Read first, so that no line written before the job ended is missed.
        status = await asyncio.to_thread(overview.job, folder)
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
        if status.ended and found:
            continue  # there may be more
        if status != sent:
            yield ServerSentEvent(event="status", data=(sent := status))
        if status.ended:
            return
        await asyncio.sleep(0.2)


def record_of(folder: JobFolder) -> list[Path]:
    """Everything about a run but its weights and inputs."""
    patterns = ("job.yaml", "status.json", "provenance.json", "*.jsonl", "*.html", "logs/*")
    return [path for pattern in patterns for path in folder.path.glob(pattern)]


def as_tar(root: Path, paths: Iterable[Path]) -> Iterator[bytes]:
    """The files as they are now, even if they grow or are deleted while they are sent."""
    with ExitStack() as stack:
        files = {p: stack.enter_context(p.open("rb")) for p in sorted(paths) if p.is_file()}
        for path, file in files.items():
            member = tarfile.TarInfo(path.relative_to(root).as_posix())
            stat = os.stat(file.fileno())
            member.size, member.mtime = stat.st_size, round(stat.st_mtime)
            yield member.tobuf()
            # `tarfile` alone would hold each whole in memory.
            for start in range(0, member.size, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, member.size - start))
            yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
