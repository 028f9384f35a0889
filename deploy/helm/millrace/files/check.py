"""`helm test`: is the api ready and guarded, and has every worker joined? It needs no token."""

import json
import os
import sys
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families


def faults(api: httpx.Client, wanted: dict[str, int]) -> list[str]:
    if not (ready := api.get("/readyz")).is_success:
        return [f"the api is not ready: {ready.text}"]
    if api.get("/v1/jobs").status_code != 401:
        return ["the api does not ask for a token"]
    live = {
        sample.labels["role"]: int(sample.value)
        for family in text_string_to_metric_families(api.get("/metrics").text)
        for sample in family.samples
        if sample.name == "millrace_workers"
    }
    return [
        f"{live.get(role, 0)} of {count} {role} workers are alive"
        for role, count in wanted.items()
        if live.get(role, 0) < count
    ]


def main() -> None:
    deadline = time.monotonic() + float(os.environ["PATIENCE_SECONDS"])
    with httpx.Client(base_url=os.environ["MILLRACE_URL"], trust_env=False) as api:
        while True:
            try:
                found = faults(api, json.loads(os.environ["WORKERS"]))
            except httpx.TransportError as error:
                found = [f"the api cannot be reached: {error}"]
            if not found or time.monotonic() > deadline:
                sys.exit("\n".join(found) or 0)
            time.sleep(1)


main()
