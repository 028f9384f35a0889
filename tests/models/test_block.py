from dataclasses import replace

import numpy as np
import pytest
import torch

from millrace.models.policy import Policy
from millrace.vocabulary import Lora
from tests import tiny

CASES = {
    "llama": ("llama", {}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "gelu": ("llama", {"hidden_act": "gelu"}),
    "qwen3": ("qwen3", {}),
    "window": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
}


def results(policy):
    """With every weight drawn anew, since norms start at one and biases and adapters at zero."""
    random = torch.Generator().manual_seed(0)
    for parameter in policy.parameters.values():
        parameter.normal_(std=0.3, generator=random).requires_grad_()
    samples, kept = [tiny.random_traces(np.random.default_rng(n)) for n in range(3)], {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        logprobs = policy.logprobs(policy.states(samples), 1)
    gradients = torch.autograd.grad(logprobs.mean(), list(policy.parameters.values()))
    return sum(kept.values()), logprobs, gradients, policy.score(samples, 1)


@pytest.mark.parametrize("lora", [None, Lora(4, 8), Lora(4, 8, targets=("q_proj",))])
@pytest.mark.parametrize("case", CASES)
def test_a_shortened_layer_keeps_less_and_computes_the_same(tmp_path, monkeypatch, case, lora):
    kind, changes = CASES[case]
    tiny.make_model(tmp_path, kind, **changes)
    spec = replace(tiny.exact_spec(tmp_path), lora=lora)
    short = Policy(spec, tiny.CPU)
    for name in ("make_lean", "shorten"):
        monkeypatch.setattr(f"millrace.models.policy.{name}", lambda *_: [])
    (less, *found), (more, *expected) = map(results, (short, Policy(spec, tiny.CPU)))
    assert short.packs
    assert less < more or lora
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "lora"), [("qwen3", None), ("llama", Lora(4, 8)), ("gemma2", None)]
)
def test_compiled_layers_and_logits_compute_the_same(models, kind, lora):
    """Traced as for any device, but run without making kernels, which tests/gpu does."""
    spec, graphs = tiny.exact_spec(models(kind), lora=lora), []
    trace = torch._dynamo.lookup_backend("aot_eager")
    with torch.compiler.set_stance(force_backend=lambda *a: graphs.append(a) or trace(*a)):
        policy = Policy(spec, tiny.CPU, compiled=True)
        assert not graphs
        found = results(policy)
    assert len(graphs) >= 6
    torch.testing.assert_close(found[1:], results(Policy(spec, tiny.CPU))[1:], atol=1e-5, rtol=1e-4)
