"""Two hosts, made of network namespaces, with TLS on every connection between them."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack

import pytest
import trustme

from millrace.launch import redis_server
from millrace.launch.supervisor import Child
from tests import tiny
from tests.faults.rig import REWARD, check_ledger
from tests.support import until, write_lines
from tests.system.conftest import MILLRACE

HEAD, FAR = "10.99.0.1", "10.99.0.2"


class Host:
    """Its processes have a network of their own, and see an empty folder in place of `hidden`."""

    def __init__(self, stack, folder, env, hidden=None):
        self.name, self.stack, self.folder = f"millrace-{uuid.uuid4().hex[:8]}", stack, folder
        made = subprocess.run(["ip", "netns", "add", self.name], capture_output=True)
        if made.returncode:
            pytest.skip("making a network namespace takes root")
        stack.callback(subprocess.run, ["ip", "netns", "delete", self.name])
        self.ip("link", "set", "lo", "up")
        self.env, self.prefix = env, ["ip", "netns", "exec", self.name]
        if hidden:  # `ip netns exec` has made the mounts private
            self.prefix += ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hidden)]

    def ip(self, *arguments):
        subprocess.run(["ip", "-n", self.name, *arguments], check=True)

    def start(self, name, *command, **env):
        command, log = [*self.prefix, *map(str, command)], self.folder / f"{name}.log"
        self.stack.callback(Child(name, command, lambda: [self.env | env], log).stop)

    def run(self, *command, **env):
        command = [*self.prefix, *map(str, command)]
        return subprocess.run(command, env=self.env | env, capture_output=True, text=True)


@pytest.mark.timeout(600)
def test_a_job_with_an_uploaded_teacher_finishes_through_a_partition(tmp_path):
    (private := tmp_path / "head").mkdir()
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert(HEAD).private_key_and_cert_chain_pem.write_to_path(private / "tls.pem")
    secrets = tmp_path / "secrets"
    settings = {
        "URL": f"https://{HEAD}:8000",
        "REDIS_URL": f"rediss://{HEAD}:6379",
        "TLS_CA_FILE": tmp_path / "ca.pem",
        "WORKER_SECRET_FILE": secrets / "worker_secret",
        "REDIS_PASSWORD_FILE": secrets / "redis_password",
        "LAPSE_SECONDS": 3,
        "STALL_SECONDS": 4,
    }
    own = {"BIND": HEAD, "STORAGE": private / "storage", "TOKEN_FILE": secrets / "token"}
    own |= {"TLS_CERT_FILE": private / "tls.pem", "TLS_KEY_FILE": private / "tls.pem"}

    def env(**more):
        return os.environ | {f"MILLRACE_{k}": str(v) for k, v in (settings | more).items()}

    for name, seed in (("student", 0), ("teacher", 1)):
        tiny.make_model(private / name, seed=seed)
    write_lines(
        private / "rows.jsonl", [{"prompt": f"say {n}", "gate": "/none"} for n in range(20)]
    )
    (private / "reward.py").write_text(REWARD)
    job = {"model": "./student", "data": "rows.jsonl", "reward": "reward.py:score"}
    job |= {"algorithm": "mopd", "teachers": {"far": "./teacher"}}
    job |= {"sampling": {"group_size": 2, "max_tokens": 4}}
    (private / "job.json").write_text(
        json.dumps(job | {"train": {"epochs": 20, "groups_per_step": 4}})
    )

    with ExitStack() as stack:
        head = Host(stack, tmp_path, env(**own))
        far = Host(stack, tmp_path, env(CACHE=tmp_path / "cache", DEVICE_ID="far"), hidden=private)
        head.ip("link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", far.name)
        for host, address in ((head, HEAD), (far, FAR)):
            host.ip("address", "add", f"{address}/24", "dev", "wire")
            host.ip("link", "set", "wire", "up")
        assert far.run("ls", private).stdout == ""
        assert head.run(MILLRACE, "init", secrets, "--redis-bind", HEAD).returncode == 0
        for host, role in ((far, "rollout"), (far, "teacher"), (head, "learner"), (head, "api")):
            host.start(role, MILLRACE, "serve", role)
        head.start("redis", redis_server.find_server(), secrets / "redis.conf", "--dir", private)
        token = (secrets / "token").read_text()

        def command(*arguments, **more):
            return head.run(MILLRACE, *arguments, MILLRACE_TOKEN=token, **more)

        until(lambda: command("list").returncode == 0, 120, pause=0.5)
        assert "CERTIFICATE_VERIFY_FAILED" in command("list", MILLRACE_TLS_CA_FILE="").stderr
        assert command("list", MILLRACE_URL=f"http://{HEAD}:8000").returncode == 1
        plain = f"import redis; redis.Redis('{HEAD}', retry=None).ping()"
        assert "ConnectionError" in far.run(sys.executable, "-c", plain).stderr
        job_id = command("submit", private / "job.json").stdout.strip()
        folder = private / "storage/jobs" / job_id

        def status():
            return json.loads((folder / "status.json").read_text())

        until(lambda: status()["step"] >= 5, 240)
        # The far side loses every packet in silence, as it would behind a dead switch.
        far.ip("route", "add", "blackhole", HEAD)
        until(lambda: "waiting for a" in (status()["stall"] or ""))
        assert status()["step"] < 100
        far.ip("route", "delete", "blackhole", HEAD)
        watched = command("watch", job_id)
        assert watched.returncode == 0, watched.stderr
        check_ledger(folder, rows=20, epochs=20, staleness=1)
        assert status()["restarts"] == []
        held = b"".join(
            path.read_bytes()
            for path in (*folder.rglob("*"), *tmp_path.glob("*.log"))
            if path.is_file()
        )
        listed = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True).stdout
        for name in ("token", "worker_secret", "redis_password"):
            assert (secrets / name).read_bytes().strip() not in held + listed
