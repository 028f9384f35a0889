"""The CUDA paths against the CPU's. Needs only torch, transformers, peft and pytest.

MILLRACE_TEST_DEVICE=cpu runs the same code without a GPU, which checks only the tests themselves.
"""

import os
import subprocess

import numpy as np
import pytest
import torch

from millrace.engines.torch.engine import TorchEngine
from millrace.learner.trainer import Trainer, TrainerSettings
from millrace.models.device import pick_device
from millrace.models.flex import FlexTreeAttention
from millrace.models.policy import Policy
from millrace.models.ranks import ALONE
from millrace.objectives.settings import Algorithm
from millrace.vocabulary import EngineSpec, ModelSpec
from tests import tiny
from tests.engines.contract import Contract
from tests.learner import sharded
from tests.learner.lessons import RATE, gradients_of, lessons_for, trainer_for

DEVICE = pick_device(os.environ.get("MILLRACE_TEST_DEVICE", "cuda"))
GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(DEVICE.type == "cuda" and not GPUS, reason="there is no GPU")
only_cuda = pytest.mark.skipif(not GPUS, reason="there is no GPU")


class TestTorchEngine(Contract):
    @pytest.fixture(scope="class", params=["qwen3", "gemma2", "qwen3_moe", "lfm2"])
    @classmethod
    def kind(cls, request):
        return request.param

    @pytest.fixture(scope="class")
    @classmethod
    def load(cls):
        return lambda model: TorchEngine(EngineSpec(model), DEVICE)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    sharded.prepare(folder := tmp_path_factory.mktemp("cases"))
    return folder, {name: sharded.run(name, folder, ALONE, tiny.CPU) for name in sharded.CASES}


@pytest.mark.parametrize("name", sharded.CASES)
def test_training_from_a_checkpoint_and_through_a_sleep_equals_the_cpus(on_cpu, name):
    folder, expected = on_cpu
    sharded.assert_same(sharded.run(name, folder, ALONE, DEVICE, resume=1), expected[name])


@only_cuda
def test_two_ranks_equal_the_cpu(on_cpu, pytestconfig):
    folder, expected = on_cpu
    env = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath / "services")}
    subprocess.run(sharded.launch(folder, "cuda"), cwd=pytestconfig.rootpath, env=env, check=True)
    for (name, _), found in torch.load(folder / "results.pt").items():
        sharded.assert_same(found, expected[name])


@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_flex_attention_is_chosen_and_matches_plain_transformers(models, kind, dtype, tolerance):
    folder = models(kind, head_dim=64, max_position_embeddings=4096, initializer_range=0.05)
    policy = Policy(ModelSpec(str(folder), weights_dtype=dtype), DEVICE)
    plain = tiny.plain_model(folder)
    assert (policy.attention is FlexTreeAttention) == (DEVICE.type == "cuda")
    policy.model.requires_grad_()
    random = np.random.default_rng(0)
    for prompt in (10, 300, 1500):
        traces = [t for _ in range(2) for t in tiny.random_traces(random, prompt=(prompt, prompt))]
        found = policy.logprobs(policy.states([(trace,) for trace in traces]), 0.7).cpu()
        expected = torch.cat([tiny.plain_logprobs(plain, trace, 0.7) for trace in traces])
        assert (found - expected).abs().max() < tolerance
        (found.mean() + expected.mean()).backward()
    for name, parameter in plain.named_parameters():
        error = policy.parameters[name].grad.cpu() - parameter.grad
        assert error.norm() < tolerance * parameter.grad.norm(), name


@pytest.mark.parametrize("name", ["grpo", "reinforce_pp", "lora", "sdpo"])
def test_compiled_layers_give_the_same_gradient(models, name):
    kind, algorithm, options = sharded.CASES[name]
    plain, compiled = (
        gradients_of(
            trainer_for(models(kind), [algorithm], device=DEVICE, compile=on, **options),
            lessons_for(models(kind), [algorithm]),
        )[0]
        for on in (False, True)
    )
    torch.testing.assert_close(compiled, plain, atol=1e-4, rtol=0)


@only_cuda
def test_a_sleeping_trainer_gives_its_memory_back(models):
    folder, algorithms = models(hidden_size=1024, intermediate_size=8192), [Algorithm()]
    before = torch.cuda.memory_allocated()
    trainer = Trainer(TrainerSettings(ModelSpec(str(folder)), algorithms), DEVICE)
    trainer.train(lessons_for(models(), algorithms), RATE)
    awake = torch.cuda.memory_allocated() - before
    trainer.sleep()
    assert torch.cuda.memory_allocated() - before < awake / 8
