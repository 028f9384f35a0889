import copy

import pytest
import torch

from millrace.models.head import Head
from millrace.models.lean import make_lean
from tests import tiny


def kept_and_gradients(model):
    kept, tokens = {}, torch.arange(40)[None]

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(tokens, labels=tokens).loss
    return sum(kept.values()), loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_a_lean_model_has_the_same_loss_and_gradients(models, kind):
    plain = tiny.plain_model(models(kind))
    make_lean(lean := copy.deepcopy(plain))
    (less, *found), (more, *expected) = map(kept_and_gradients, (lean, plain))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert less < more or kind != "llama"


def test_a_norm_that_computes_something_else_is_left_alone(models):
    model = tiny.plain_model(models())

    class OffsetRMSNorm(type(model.model.norm)):
        def forward(self, inputs):
            return super().forward(inputs) + 1

    model.model.norm.__class__ = OffsetRMSNorm
    before = model(tokens := torch.arange(9)[None]).logits
    make_lean(model)
    torch.testing.assert_close(model(tokens).logits, before)


def test_layers_of_one_class_are_compared_apart_if_their_settings_differ(models):
    model = tiny.plain_model(models())

    class ScaledMLP(type(model.model.layers[0].mlp)):
        def forward(self, inputs):
            return super().forward(inputs) * self.factor

    for factor, layer in enumerate(model.model.layers, 1):
        layer.mlp.__class__, layer.mlp.factor = ScaledMLP, factor
    before = model(tokens := torch.arange(9)[None]).logits
    make_lean(model)
    torch.testing.assert_close(model(tokens).logits, before)


def test_a_nearly_certain_token_keeps_its_gradient_in_bfloat16(models):
    model = tiny.plain_model(models()).bfloat16()
    with torch.no_grad():
        model.lm_head.weight.zero_()[3, 0] = 14
    hidden = torch.eye(1, model.config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    head, row, token = Head(model), torch.tensor([0]), torch.tensor([3])
    found, expected = (
        torch.autograd.grad(logprob.sum(), hidden)[0]
        for logprob in (head.logprobs(hidden, row, token, 1), head.log_softmax(hidden, 1)[0, 3])
    )
    assert expected[0, 0] > 0
    torch.testing.assert_close(found, expected, atol=0, rtol=0.02)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_head_is_sliced_unless_it_caps_its_logits(models, monkeypatch, kind):
    monkeypatch.setattr("millrace.models.head._SLICE", 7)
    model = tiny.plain_model(models(kind))
    weight, random = model.lm_head.weight, torch.Generator().manual_seed(0)
    hidden = torch.randn(3, weight.shape[1], generator=random, requires_grad=True)
    rows, tokens = torch.tensor([0, 0, 1, 2]), torch.tensor([6, 7, 0, len(weight) - 1])
    expected = Head(model).log_softmax(hidden, 0.7)[rows, tokens]
    gradients = torch.autograd.grad(expected.square().sum(), [hidden, weight])
    (head := Head(model)).train_in_slices({weight: (total := torch.zeros_like(weight))})
    (found := head.logprobs(hidden, rows, tokens, 0.7)).square().sum().backward()
    of_weight = total if kind == "llama" else weight.grad
    torch.testing.assert_close([found, hidden.grad, of_weight], [expected, *gradients])
