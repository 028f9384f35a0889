from contextlib import nullcontext

import pytest

from millrace.engines.shelf import Shelf
from millrace.settings import Settings
from millrace.vocabulary import EngineSpec
from tests import tiny
from tests.engines.contract import Contract, assert_samples_from, offer

pytestmark = pytest.mark.timeout(900)


def start(model, **options):
    spec = EngineSpec(model, "vllm", max_length=128, **options)
    return Shelf(tiny.CPU, Settings().vllm_args).hold({"policy": spec})["policy"]


class TestVllmEngine(Contract):
    @pytest.fixture(scope="class", params=["qwen3", "llama"])
    @classmethod
    def kind(cls, request):
        return request.param

    @pytest.fixture(scope="class")
    @classmethod
    def load(cls):
        return start


@pytest.mark.parametrize(
    ("kind", "ways"), [("qwen2", 2), ("qwen3_moe", 1), ("gpt2", 1), ("gemma2", 1)]
)
def test_an_update_reaches_other_architectures_and_tensor_parallel_workers(models, kind, ways):
    shape = {"n_embd": 128} if kind == "gpt2" else {"head_dim": 32, "hidden_size": 128}
    engine = start(
        tiny.exact_spec(models(kind, initializer_range=0.1, **shape)), tensor_parallel=ways
    )
    try:
        with engine.serving(nullcontext):
            offer(
                engine,
                1,
                updated := tiny.plain_model(models(kind, seed=1, initializer_range=0.1, **shape)),
            )
            assert_samples_from(engine, updated, 1)
    finally:
        engine.close()
