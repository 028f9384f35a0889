"""Fetches a job's code from the api, so that workers need no shared disk."""

import hashlib
from pathlib import Path

import httpx

from millrace.bus.board import Record
from millrace.errors import Refusal


def fetch_code(record: Record, url: str, secret: str, folder: Path) -> dict[str, Path]:
    """Stores each Python file of the job in `folder`, and returns the paths by name."""
    paths = {}
    with httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {secret}"},
        transport=httpx.HTTPTransport(retries=8),
        timeout=60,
    ) as api:
        for name, digest in record.files.items():
            if not name.endswith(".py"):
                continue
            try:
                content = api.get(f"/worker/{record.job_id}/{digest}").raise_for_status().content
            except httpx.HTTPError as error:
                raise Refusal(f"a rollout worker cannot fetch {name} from {url}: {error}") from None
            if hashlib.sha256(content).hexdigest() != digest:
                raise Refusal(f"{name} has been altered in the job folder")
            paths[name] = folder / digest
            paths[name].write_bytes(content)
    return paths
