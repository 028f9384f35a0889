"""What Compose makes of our files, and what it would not notice until it had an engine."""

from pathlib import Path

import pytest

from tests.deploy.compose import example, resolve, started
from tests.deploy.images import stages
from tests.deploy.tools import ROOT, run, tool

VARIANTS = {
    "no .env": "",
    "a copy of the example": (ROOT / ".env.example").read_text(),
    "two GPUs": example("Two GPUs"),
    "eight GPUs": example("Eight GPUs"),
    "a sandbox": example("A sandbox"),
    "no GPU": example("No GPU"),
}
READERS = ("api", "learner", "rollout", "teacher")


def gpus(dotenv):
    services = started(resolve(dotenv)).items()
    return {n: s["environment"]["CUDA_VISIBLE_DEVICES"] for n, s in services if "deploy" in s}


@pytest.mark.parametrize("dotenv", VARIANTS.values(), ids=list(VARIANTS))
def test_each_variant_resolves_to_files_that_exist_and_safe_services(dotenv):
    services = resolve(dotenv)
    assert started(services).keys() >= {*READERS, "init", "redis", "prometheus", "grafana"}
    for name, service in services.items():
        if build := service.get("build"):
            assert (Path(build["context"]) / build["dockerfile"]).is_file()
            assert build["target"] in stages()
            assert (build["target"] == "gpu") == ("deploy" in service)
        for mount in (each for each in service["volumes"] if each["type"] == "bind"):
            assert Path(mount["source"]).exists()
            assert mount["read_only"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        if name != "init":
            assert service["healthcheck"]["test"]
            assert service["restart"] == "unless-stopped"
        if "deploy" in service:
            (device,) = service["deploy"]["resources"]["reservations"]["devices"]
            assert device == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
            assert int(service["shm_size"]) >= 2**30


def test_gpus_go_where_the_examples_say():
    assert gpus("") == {"learner": "0", "rollout": "0", "teacher": "0"}
    assert gpus(VARIANTS["two GPUs"]) == {"learner": "1", "rollout": "0", "teacher": "0"}
    assert gpus(VARIANTS["eight GPUs"]) == {
        "learner": "4,5,6,7",
        "rollout": "0",
        "rollout-2": "1",
        "teacher": "2",
        "teacher-2": "3",
    }
    assert not any("deploy" in service for service in resolve(VARIANTS["no GPU"]).values())


def test_each_secret_and_folder_reaches_only_those_that_need_it():
    services = resolve("HF_TOKEN=hub\nMODELS_DIR=/srv/models", "MILLRACE_SECRET_JUDGE=key")

    def having(variable):
        return {n for n, s in services.items() if s.get("environment", {}).get(variable)}

    def mounting(source):
        return {n for n, s in services.items() if any(m["source"] == source for m in s["volumes"])}

    readers = {name for name in services if name.startswith(READERS)}
    assert having("HF_TOKEN") == mounting("/srv/models") == mounting("cache") == readers
    assert having("MILLRACE_SECRET_JUDGE") == {n for n in services if n.startswith("rollout")}
    assert mounting("token") == {"init", "api"}
    assert mounting("sandbox") == {"init", "sandbox", *having("MILLRACE_SECRET_JUDGE")}
    assert "sandbox" not in mounting("secrets") | started(services).keys()
    assert not having("MILLRACE_SANDBOX_URL")
    assert mounting("storage") == {"api", "learner"}


def test_the_learner_has_as_long_to_stop_as_torchrun_gives_its_ranks():
    learner = resolve("CHECKPOINT_SECONDS=1800")["learner"]
    assert learner["stop_grace_period"] == "30m0s"
    assert learner["environment"]["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "1800"


def test_the_protocol_passes_buf_lint():
    assert len(run(tool("buf"), "ls-files").stdout.split()) == len(list(ROOT.glob("proto/**/*.*")))
    assert not run(tool("buf"), "lint").stdout
