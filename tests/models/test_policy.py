import math

import numpy as np
import pytest
import torch

from millrace.errors import Refusal
from millrace.models.policy import UNKNOWN_LOGPROB, Policy
from millrace.vocabulary import ModelSpec, Trace
from tests import tiny


def samples(seed, **options):
    random = np.random.default_rng(seed)
    return [(trace,) for _ in range(3) for trace in tiny.random_traces(random, **options)]


@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
@pytest.mark.parametrize(("budget", "chunk", "temperature"), [(None, 999, 1.0), (200, 7, 0.7)])
def test_packed_values_and_gradients_equal_each_sample_alone(
    models, kind, budget, chunk, temperature
):
    policy, plain = Policy(tiny.exact_spec(models(kind)), tiny.CPU), tiny.plain_model(models(kind))
    assert policy.packs == (kind not in tiny.UNPACKED)
    policy.chunk = chunk
    policy.model.requires_grad_()
    batch = samples(0, prompt=(1, 150), holes=True)
    policy.activation_bytes = 0 if budget else math.inf
    for pack, states in policy.passes(batch, budget):
        found = policy.logprobs(states, temperature)
        expected = torch.cat([tiny.plain_logprobs(plain, batch[i][0], temperature) for i in pack])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        weights = torch.randn(len(found), generator=torch.manual_seed(0)) / len(found)
        (found @ weights).backward()
        (expected @ weights).backward()
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(policy.parameters[name].grad, parameter.grad, atol=1e-4, rtol=0)


@pytest.mark.parametrize("budget", [1, 20, 45, None])
def test_scores_do_not_depend_on_the_split(models, budget):
    policy, plain = Policy(tiny.exact_spec(models()), tiny.CPU), tiny.plain_model(models())
    batch = samples(1)
    for (trace,), scores in zip(batch, policy.score(batch, 1.0, budget), strict=True):
        np.testing.assert_allclose(scores, tiny.plain_logprobs(plain, trace).detach(), atol=1e-4)


def test_the_traces_of_one_sample_are_joined_in_order(models):
    policy = Policy(tiny.exact_spec(models()), tiny.CPU)
    (first,), (second,) = samples(2)[3:5]
    joined, *apart = policy.score([(first, second), (first,), (second,)], 1.0)
    np.testing.assert_allclose(joined, np.concatenate(apart), atol=1e-5)


def test_bfloat16_compute_stays_near_float32_on_the_same_rounded_weights(models):
    batch, found = samples(3, prompt=(100, 150)), {}
    for dtype in ("bfloat16", "float32"):
        policy = Policy(ModelSpec(str(models()), compute_dtype=dtype), tiny.CPU)
        assert policy.packs
        assert all((p == p.bfloat16()).all() for p in policy.parameters.values())
        policy.model.requires_grad_()
        logprobs = policy.logprobs(policy.states(batch), 1.0)
        logprobs.mean().backward()
        gradient = torch.cat([p.grad.flatten().float() for p in policy.parameters.values()])
        found[dtype] = logprobs, gradient
    (narrow, narrow_gradient), (wide, wide_gradient) = found.values()
    assert (narrow - wide).abs().mean() < 0.03
    assert (narrow_gradient - wide_gradient).norm() < 0.05 * wide_gradient.norm()


def test_no_more_than_a_chunk_of_logits_is_kept_for_the_backward_pass(models):
    policy = Policy(tiny.exact_spec(models(vocab_size=5000)), tiny.CPU)
    policy.chunk = 4
    policy.model.requires_grad_()
    states, rows = policy.states(samples(4)), []

    def note(tensor):
        if tensor.shape[-1:] == (5000,) and tensor.untyped_storage().nbytes() != 5000 * 32 * 4:
            rows.append(tensor.numel() // 5000)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        logprobs = policy.logprobs(states, 1.0)
    assert len(logprobs) > 40
    assert 0 < sum(rows) <= 4


def test_an_id_beyond_the_teachers_vocabulary_is_scored_as_very_unlikely(models):
    trace = Trace.of(np.int32([1, 5]), np.int32([6, tiny.SIZE + 3, 7]))
    (scores,) = Policy(tiny.exact_spec(models()), tiny.CPU).score([(trace,)], 1.0)
    assert scores[1] == UNKNOWN_LOGPROB
    assert (scores[[0, 2]] > UNKNOWN_LOGPROB).all()


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    config = tiny.make_model(tmp_path) / "config.json"
    config.write_text(
        config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3')
    )
    with pytest.raises(Refusal, match=r"has no weights for model\.layers\.2"):
        Policy(tiny.exact_spec(tmp_path), tiny.CPU)
