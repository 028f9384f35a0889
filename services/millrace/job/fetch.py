"""A job's code and uploaded models, fetched from the api, so that workers need no shared disk."""

import hashlib
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
from filelock import FileLock

from millrace.errors import Refusal
from millrace.job.inputs import Inputs
from millrace.settings import Settings

_KEPT_SECONDS = 7 * 24 * 3600

Wait = Callable[[str | None, float], None]


def fetched(settings: Settings, job_id: str, digests: Mapping[str, str], wait: Wait) -> Inputs:
    """Each file is fetched when it is first needed, and cached until a week after its last use.

    While the api is away, `wait` is called with the cause.
    """
    (folder := settings.cache / "files").mkdir(mode=0o700, parents=True, exist_ok=True)
    for path in folder.iterdir():
        with suppress(OSError):
            old = path.stat().st_atime < time.time() - _KEPT_SECONDS
            if old and path.stem not in digests.values():
                path.unlink()
    return Inputs(digests, partial(_fetch, settings, job_id, wait), settings.cache / "models")


def _fetch(settings: Settings, job_id: str, wait: Wait, digest: str) -> Path:
    path = settings.cache / "files" / digest
    with FileLock(path.with_suffix(".lock")):
        while not path.exists():
            try:
                _download(settings, f"{settings.url.rstrip('/')}/worker/{job_id}/{digest}", path)
                wait(None, 0)
            except httpx.HTTPError as error:
                cause = f"cannot fetch the job's files from {settings.url}: {error}"
                if isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error:
                    raise Refusal(f"a worker {cause}") from None
                wait(cause, 0.5)
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    return path


def _download(settings: Settings, url: str, path: Path) -> None:
    headers = {"Authorization": f"Bearer {settings.secret('worker_secret')}"}
    digest = hashlib.sha256()
    with (
        httpx.Client(verify=settings.trust(), trust_env=False, timeout=20) as api,
        api.stream("GET", url, headers=headers) as reply,
        (staged := path.with_suffix(".partial")).open("wb") as file,
    ):
        for chunk in reply.raise_for_status().iter_bytes():
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
    if digest.hexdigest() != path.name:
        raise Refusal(f"inputs/{path.name} has been altered in the job folder")
    staged.replace(path)
