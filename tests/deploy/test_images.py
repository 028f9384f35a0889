"""The Dockerfile's steps, replayed. The wiring tests train on what they install."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy import chart, compose
from tests.deploy.images import stages
from tests.deploy.tools import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("target", ["api", "cpu", "gpu"])
def test_each_target_installs_the_command_and_ends_as_a_user(images, target):
    image = images(target)
    assert "serve" in image.run("millrace --help")
    assert image.run("python -c 'import millrace; print(millrace)'").count(str(image.root)) == 1
    assert image.settings["USER"] == "10001:10001"


def test_the_cpu_image_lacks_nothing_and_the_api_image_only_torch(images):
    assert "No broken requirements" in images("cpu").run("pip check")
    lacking = re.findall(r"requires (\S+),", images("api").run("pip check || true"))
    assert sorted(lacking) == ["peft", "torch"]


def test_the_pins_meet_the_projects_requirements():
    texts = [path.read_text() for path in (ROOT / "deploy/requirements").glob("*.txt")]
    texts.append((ROOT / "deploy/Dockerfile").read_text())
    pins = dict(re.findall(r"([\w.-]+)==(\S+)", "\n".join(texts)))
    for needed in map(Requirement, PROJECT["dependencies"]):
        pin = pins.get(canonicalize_name(needed.name))
        assert pin, f"{needed} is not pinned; run deploy/requirements/lock.sh"
        assert pin in needed.specifier, f"{needed} is at {pin}; run deploy/requirements/lock.sh"


def test_versions_follow_the_project():
    (vllm,) = PROJECT["optional-dependencies"]["vllm"]
    assert stages()["gpu"][0] == vllm.replace("vllm==", "vllm/vllm-openai:v")
    pods = chart.pods(chart.render({}))
    images = {name: pod["spec"]["containers"][0]["image"] for name, pod in pods.items()}
    assert images["api"] == f"millrace:{PROJECT['version']}-api"
    assert images["learner"] == f"millrace:{PROJECT['version']}-gpu"
    assert images["redis"] == compose.resolve()["redis"]["image"]


def test_the_user_owns_every_folder_that_compose_lets_it_write():
    owned = (ROOT / "deploy/add-user.sh").read_text().splitlines()[-1].split()
    ours = [service for service in compose.resolve().values() if "build" in service]
    written = {m["target"] for each in ours for m in each["volumes"] if not m.get("read_only")}
    assert written == {word for word in owned if word.startswith("/")}
