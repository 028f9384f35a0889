import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from millrace.bus.board import Device
from millrace.errors import Refusal
from millrace.job.memory import GIB, Needs, Sizes
from millrace.learner.budgets import Tenant, divide, extend
from millrace.models.loading import add_adapter
from millrace.sizing import Shape
from millrace.vocabulary import Lora
from tests.support import job_with

QWEN3_1_7B = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def tenant(name, need, *devices, memory=16):
    on = [Device(id=each, memory=memory * GIB, budgeted=True) for each in devices or "0"]
    return Tenant(name, name.rstrip("0123456789"), on, round(need * GIB))


@pytest.mark.parametrize(
    ("kind", "changes"), [("qwen3", QWEN3_1_7B), ("llama", {}), ("qwen3_moe", {}), ("gpt2", {})]
)
def test_a_configuration_gives_the_number_of_parameters(kind, changes):
    config = AutoConfig.for_model(kind, **changes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shape, size = Shape.of(config), model.num_parameters()
    assert shape.parameters == pytest.approx(size, rel=0.01)
    add_adapter(model, Lora(rank=16, alpha=32))
    assert shape.adapter_parameters(16) == pytest.approx(model.num_parameters() - size, rel=0.15)


def test_services_that_fit_together_stay_awake_and_share_what_is_spare():
    budgets = divide([tenant("learner", 6), tenant("rollout", 3), tenant("teacher", 2)])
    assert not any(budget.sleeps for budget in budgets.values())
    assert [round(b.memory / GIB) for b in budgets.values()] == [8, 5, 2]


def test_services_that_fit_only_apart_take_turns_on_each_device_that_they_share():
    tenants = [
        tenant("learner", 12, "0", "1"),
        tenant("rollout1", 9, "1"),
        tenant("rollout2", 9, "2"),
    ]
    assert [budget.sleeps for budget in divide(tenants).values()] == [True, True, False]


def test_a_newcomer_gets_memory_only_if_it_takes_none_from_others():
    first = [tenant("learner", 6), tenant("rollout1", 3)]
    granted = divide(first)
    assert extend(granted, [*first, tenant("rollout2", 3)]) == granted
    assert extend(granted, [*first, tenant("rollout2", 3, "1")]).keys() == {*granted, "rollout2"}
    assert extend(granted, [first[0], tenant("rollout3", 3)])["rollout3"] == granted["rollout1"]


def test_a_model_of_1_7_billion_is_told_to_use_lora_on_16_gb_and_then_fits():
    shape = Shape.of(AutoConfig.for_model("qwen3", **QWEN3_1_7B))
    lengths = {"longest_prompt": 1024, "longest_sample": 2048, "context": 32768}
    sizes = Sizes(**lengths, steps=1, agents=[], student=shape, teachers={}, teacher_lengths={})

    def budgets(**model):
        needs = Needs(job_with(model={"path": "m"} | model, sampling={"max_tokens": 1024}), sizes)
        both = {"learner": needs.learner(1), "rollout": needs.rollout()}
        return divide([tenant(name, need / GIB, memory=15) for name, need in both.items()])

    with pytest.raises(Refusal, match=r"the learner needs about 3\d\.\d GiB .* Set model.lora"):
        budgets()
    assert all(budget.need <= budget.memory for budget in budgets(lora={}).values())
