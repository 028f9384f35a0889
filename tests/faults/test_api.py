"""The api as a process under a cap on memory, against generated requests and oversized ones."""

import gzip
import json
import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from millrace.launch.stack import free_port
from millrace.launch.supervisor import Child
from tests.api.conftest import DIGEST, ROWS
from tests.support import until
from tests.system.conftest import MILLRACE


@pytest.fixture
def api(settings, models, tmp_path):
    port = free_port()
    names = ("storage", "redis_url", "namespace", "worker_secret_file")
    env = os.environ | {f"MILLRACE_{name.upper()}": str(getattr(settings, name)) for name in names}
    env |= {"MILLRACE_TOKEN": "token", "MILLRACE_PORT": str(port), "HF_HUB_OFFLINE": "1"}
    child = Child("api", [MILLRACE, "serve", "api"], lambda: [env], tmp_path / "log")
    headers, transport = {"Authorization": "Bearer token"}, httpx.HTTPTransport(retries=7)
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, transport=transport, timeout=20
        ) as http:
            http.post("/v1/files", content=ROWS)
            job = {"model": str(models()), "data": "rows.jsonl", "reward": "exact"}
            http.body = {"job": job, "files": {"rows.jsonl": DIGEST}}
            http.post("/v1/jobs", json=http.body | {"id": "known"}).raise_for_status()
            http.post("/v1/jobs/known/cancel")
            process = psutil.Process(child.pids[0])
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 2**30,) * 2)
            yield http
            assert http.get("/readyz").is_success
    finally:
        child.stop()


def test_schemathesis_finds_no_server_error(api, tmp_path):
    """With ids that it makes up, and with that of a job. A queued job's events would never end."""
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{api.base_url}/openapi.json",
    ]
    command += ["--header", "Authorization: Bearer token", "--checks", checks, "--seed", "0"]
    command += ["--max-examples", "30", "--phases", "coverage,fuzzing"]
    known, left_out = '[parameters]\nid = "known"', "--exclude-operation-id-regex"
    for config, more in [
        (known, ["--include-operation-id", "events"]),
        (known, [left_out, "delete|events"]),
        ("", [left_out, "events"]),
    ]:
        (tmp_path / "schemathesis.toml").write_text(config)
        done = subprocess.run([*command, *more], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-4000:]


ODD = [
    None,
    True,
    -1,
    0,
    10**30,
    1e308,
    "",
    "\0",
    "a" * 3000,
    "/" + "a" * 900,
    "../..",
    "{",
    "job:",
    [],
    {},
    [[]],
    {"": {}},
]


def test_no_value_of_any_setting_is_a_server_error(api):
    """A job is an open mapping to OpenAPI, so schemathesis never gets this far into one."""
    full = {"eval": {"data": "rows.jsonl"}, "model": {"path": api.body["job"]["model"], "lora": {}}}
    reply = api.post("/v1/jobs", json=api.body | {"job": api.body["job"] | full})

    def variants(value):
        yield from ODD
        for key in (
            list(value)
            if isinstance(value, dict)
            else [0] * (isinstance(value, list) and bool(value))
        ):
            for inner in variants(value[key]):
                yield value | {key: inner} if isinstance(value, dict) else [inner]

    for job in variants(reply.json()["job"]):
        reply = api.post("/v1/jobs", json=api.body | {"job": job})
        assert reply.status_code in (201, 422), (job, reply.text)
        if reply.is_success:
            api.post(f"/v1/jobs/{reply.json()['id']}/cancel").raise_for_status()
            api.delete(f"/v1/jobs/{reply.json()['id']}").raise_for_status()


def test_input_past_each_limit_is_refused(api):
    def with_data(name, content):
        digest = api.post("/v1/files", content=content).json()["digest"]
        return json.dumps({"job": api.body["job"] | {"data": name}, "files": {name: digest}})

    nested = '{"job": {"prompt": {"template_args": %s}}}'
    for content, status, cause in [
        (" " * (2**20 + 1), 413, "at most 1048576 bytes"),
        (nested % ('{"a":' * 40 + "1" + "}" * 40), 422, "nested more than 32"),
        (nested % ("[" * 400_000 + "]" * 400_000), 400, "parsing the body"),
        ('{"job": {"seed": NaN}}', 422, "not JSON compliant"),
        ('{"job": {"name": "\\ud800"}}', 422, "surrogates"),
        (json.dumps({"job": {}, "files": dict.fromkeys(range(5001), "")}), 422, "at most 5000"),
        (with_data("a.gz", gzip.compress(bytes(2**24)) * 256), 422, "at most 16 MiB"),
        (with_data("a", '{"prompt": ' + "[" * 10**6), 422, "nested more than 64"),
        (with_data("a", json.dumps({"prompt": "a" * 15_000_000})), 422, "leaves no room"),
    ]:
        reply = api.post("/v1/jobs", content=content, headers={"Content-Type": "application/json"})
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text[:300]
    with socket.create_connection((api.base_url.host, api.base_url.port), timeout=20) as raw:
        head = f"POST /v1/files HTTP/1.1\r\nHost: a\r\nContent-Length: {2**37}\r\n"
        raw.sendall(f"{head}Authorization: Bearer token\r\n\r\n".encode())
        assert b" 413 " in until(lambda: raw.recv(100))
