"""Two ranks under torchrun and FSDP2, over gloo, against one."""

import os
import subprocess

import pytest
import torch

from millrace.models.ranks import ALONE
from tests import tiny
from tests.learner import sharded


@pytest.fixture(scope="module")
def runs(tmp_path_factory, pytestconfig):
    sharded.prepare(folder := tmp_path_factory.mktemp("ranks"))
    alone = {name: sharded.run(name, folder, ALONE, tiny.CPU) for name in sharded.CASES}
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(sharded.launch(folder, "cpu"), cwd=pytestconfig.rootpath, env=env, check=True)
    return folder, alone, torch.load(folder / "results.pt")


@pytest.mark.parametrize("name", sharded.CASES)
def test_two_ranks_hold_half_each_and_give_the_gradients_and_weights_of_one(runs, name):
    _, alone, two = runs
    assert alone[name]["gradients"].norm() > 0.01
    sharded.assert_same(two[name, 0], alone[name])
    assert two[name, 0]["share"] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("name", sharded.CASES)
def test_a_checkpoint_resumes_on_another_number_of_ranks(runs, name):
    folder, alone, two = runs
    sharded.assert_same(two[name, 1], alone[name])
    sharded.assert_same(sharded.run(name, folder, ALONE, tiny.CPU, resume=2), alone[name])
