"""The sandbox, here and as a service, and the reward that uses it."""

import os
import socket
import sys
import uuid
from pathlib import Path

import httpx
import psutil
import pytest

from millrace.errors import Refusal
from millrace.launch.stack import free_port
from millrace.launch.supervisor import Child
from millrace.usercode.jail import MAX_PROCESSES, Run
from millrace.usercode.sandbox import run_sandboxed
from tests.support import until
from tests.web import serving

ROW = {"tests": ["assert f(1) == 2", "assert f(5) == 6"]}
RIGHT = "def f(n):\n    return n + 1\n"


@pytest.fixture(scope="module")
def service(bubblewrap, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("sandbox"), free_port()
    (folder / "secret").write_text("the-secret")
    env = {"MILLRACE_SANDBOX_SECRET_FILE": str(folder / "secret")}
    command = [sys.executable, "-m", "millrace", "serve", "sandbox"]
    child = Child(
        "sandbox",
        command,
        lambda: [os.environ | env | {"MILLRACE_PORT": str(port)}],
        folder / "log",
    )
    with httpx.Client(transport=httpx.HTTPTransport(retries=7)) as http:
        assert http.post(f"http://127.0.0.1:{port}/v1/run", json={"program": ""}).status_code == 401
    yield env | {"MILLRACE_SANDBOX_URL": f"http://127.0.0.1:{port}"}
    child.stop()


@pytest.fixture(params=["here", "service"])
def sandbox(request, bubblewrap, monkeypatch):
    if request.param == "service":
        for name, value in request.getfixturevalue("service").items():
            monkeypatch.setenv(name, value)


def test_right_programs_pass_and_wrong_ones_get_their_cause(rewards, sandbox):
    rewards.start("code", agents={"share": {"reward": {"use": "code", "partial": True}}})
    fenced = f"First:\n```python\nwrong\n```\nThen:\n```py\n{RIGHT}```\nDone."
    main = RIGHT + "if __name__ == '__main__':\n    input()"
    assert [each.reward for each in rewards.score(RIGHT, fenced, main, row=ROW)] == [1, 1, 1]
    wrong = {
        "def f(n):\n    return 2": "assert f(5) == 6",
        "def f(:": "SyntaxError",
        "import os; os._exit(0)": "ended before the test did",
        "print(open('/program/main.py').read()); exit()": "ended before the test did",
        "import ctypes; ctypes.string_at(0)": "status 139",
        "": "There is no program",
    }
    for verdict, cause in zip(rewards.score(*wrong, row=ROW), wrong.values(), strict=True):
        assert (verdict.reward, cause in verdict.feedback) == (0, True), verdict
    assert rewards.one("def f(n):\n    return 2", ROW, agent="share").reward == 0.5
    for row in (
        {"test": "def check(g):\n    assert g(1) == 2", "entry_point": "f"},
        {"test_list": ["assert f(one) == 2"], "test_setup_code": "one = 1"},
    ):
        assert rewards.one(RIGHT, row).reward == 1
    pairs = {
        "reward_model": {"ground_truth": '{"inputs": ["1\\n", "5"], "outputs": ["2", "6\\n"]}'}
    }
    right, wrong = rewards.score("print(int(input()) + 1)", "print(2)", row=pairs)
    assert (right.reward, wrong.reward, "It printed '2\\n'" in wrong.feedback) == (1, 0, True)
    assert rewards.one(RIGHT, {"tests": [7]}).mishap == "error"


def test_a_program_that_overruns_scores_0_and_leaves_nothing_behind(rewards, sandbox):
    mark = uuid.uuid4().hex
    sleeper = (
        f"os.execv(sys.executable, [sys.executable, '-c', 'import time; time.sleep(99)', '{mark}'])"
    )
    programs = {
        "while True: pass": "too much time",
        "import time; time.sleep(99)": "too much time",
        "x = []\nwhile True: x.append('a' * 2**20)": "too much memory",
        "import mmap\nx = mmap.mmap(-1, 2**32)\nwhile 1: x.write(b'a' * 2**22)": "too much memory",
        "while True: print('a' * 999)": "too much output",
        "for n in range(999): open(str(n), 'wb').write(bytes(2**22))": "No space left",
        f"import os, sys, time\nos.fork() or (os.setsid(), {sleeper})\ntime.sleep(0.3)": "Name",
    }
    found = rewards.start({"use": "code", "seconds": 1.5, "memory_mb": 128}).score(
        *programs, row=ROW
    )
    for verdict, cause in zip(found, programs.values(), strict=True):
        assert (verdict.reward, cause in verdict.feedback) == (0, True), verdict
    until(
        lambda: (
            not [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]
        ),
        5,
    )
    assert run_sandboxed(Run("import os; print(os.listdir())")).stdout == "[]\n"


def test_a_program_can_start_only_so_many_processes(sandbox):
    program = (
        "import os, time\nfor n in range(200):\n    try:\n        os.fork() or time.sleep(99)\n"
        "    except OSError:\n        break\nprint(n)"
    )
    assert 1 < int(run_sandboxed(Run(program, memory_mb=2048)).stdout) < MAX_PROCESSES


def test_a_program_reaches_no_file_server_or_variable_outside(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    (outside := tmp_path / "outside").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for attempt, error in {
            f"open({str(outside)!r})": "FileNotFoundError",
            f"open({__file__!r})": "FileNotFoundError",
            f"socket.create_connection({server.getsockname()})": "ConnectionRefusedError",
            "os.environ['HF_TOKEN']": "KeyError",
            f"open({str(Path(sys.prefix, 'lib', uuid.uuid4().hex))!r}, 'w')": "Read-only",
        }.items():
            outcome = run_sandboxed(Run(f"import os, socket; {attempt}"))
            assert (outcome.status, error in outcome.stderr) == (1, True), outcome


def test_with_no_sandbox_the_job_is_refused(rewards, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for settings in ({"reward": "code"}, {"reward": "exact", "agents": {"a": {"tools": "python"}}}):
        with pytest.raises(Refusal, match="needs a sandbox, and there is none"):
            rewards.start(**settings)


def test_a_failure_of_the_sandbox_is_never_a_score(rewards, service, monkeypatch):
    monkeypatch.setenv("MILLRACE_SANDBOX_SECRET_FILE", service["MILLRACE_SANDBOX_SECRET_FILE"])

    def failing(path, headers, body):
        probe = body["program"] == "print(1)"
        return (200, {"status": 0, "stdout": "1\n", "stderr": ""}) if probe else (503, {})

    with serving(failing) as url:
        monkeypatch.setenv("MILLRACE_SANDBOX_URL", url)
        rewards.start("code", rollout={"reward_timeout": 2, "reward_timeout_score": 0})
        verdict = rewards.one(RIGHT, ROW)
    with serving(lambda *_: (401, {})) as url:
        monkeypatch.setenv("MILLRACE_SANDBOX_URL", url)
        with pytest.raises(Refusal, match=r"needs a sandbox, and there is none .*401"):
            rewards.start("code")
    assert (verdict.reward, verdict.mishap) == (None, "error")
