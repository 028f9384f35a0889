"""Attention over deep trees."""

import numpy as np
import pytest
import torch

from millrace.models.attention import Call, TreeAttention
from millrace.models.flex import FlexTreeAttention
from millrace.models.policy import Policy
from millrace.models.tree import build_tree, split_evenly
from millrace.vocabulary import Trace
from tests import tiny


def group(random, prompt, completion):
    start = tiny.random_ids(random, prompt, prompt)
    return [Trace.of(start, tiny.random_ids(random, completion // 2, completion)) for _ in range(3)]


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(("prompt", "activation_bytes"), [(900, 0), (900, 2**40), (500, 2**40)])
def test_a_long_pack_equals_each_sample_alone(models, kind, prompt, activation_bytes):
    folder = models(kind, max_position_embeddings=4096)
    policy, plain = Policy(tiny.exact_spec(folder), tiny.CPU), tiny.plain_model(folder)
    policy.model.requires_grad_()
    policy.activation_bytes = activation_bytes
    traces = group(np.random.default_rng(0), prompt, 400)
    found = policy.logprobs(policy.states([(trace,) for trace in traces]), 1.0)
    expected = torch.cat([tiny.plain_logprobs(plain, trace) for trace in traces])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    for logprobs in (found, expected):
        logprobs.mean().backward()
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(policy.parameters[name].grad, parameter.grad, atol=1e-4, rtol=0)


def test_what_is_kept_for_the_backward_pass_is_linear_in_depth_and_less_when_recomputed(models):
    policy = Policy(tiny.exact_spec(models(max_position_embeddings=8192)), tiny.CPU)
    policy.model.requires_grad_()

    def kept(size, activation_bytes=2**40):
        policy.activation_bytes, storages = activation_bytes, {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            policy.states([(Trace.of(np.ones(size, np.int32), np.int32([5])),)])
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    assert kept(6000) <= 4 * kept(1500)
    assert kept(1500, activation_bytes=0) < kept(1500) / 4


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (200, 2.0)])
def test_flex_attention_lists_the_right_blocks_and_gives_the_same_values(window, softcap):
    random = np.random.default_rng(1)
    tree = build_tree([trace.tokens for _ in range(2) for trace in group(random, 420, 300)])
    flex = FlexTreeAttention(tree, tiny.CPU)
    mask = flex.block_mask(window)
    nodes = torch.arange(mask.shape[-1])
    blocks = (
        mask.mask_mod(0, 0, nodes[:, None], nodes).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    )
    listed = mask.to_dense()[0, 0].bool()
    assert (listed >= blocks.any(3).any(1)).all()
    assert listed.float().mean() < 0.3
    full = [
        (q, k)
        for q, n in enumerate(mask.full_kv_num_blocks[0, 0])
        for k in mask.full_kv_indices[0, 0, q, :n]
    ]
    assert all(blocks[q, :, k].all() for q, k in full)
    assert full or window
    tensors = [
        torch.randn(heads, len(tree.tokens), 16, generator=torch.manual_seed(heads))
        for heads in (4, 2, 2)
    ]
    call = Call(None, *tensors, 0.25, window, softcap)
    torch.testing.assert_close(flex(call), TreeAttention(tree, tiny.CPU)(call), atol=1e-4, rtol=0)


def test_ranks_get_shares_of_about_equal_work():
    random = np.random.default_rng(2)
    samples = [[trace.tokens] for _ in range(20) for trace in group(random, 30, 200)]
    shares = split_evenly(samples, 4)
    assert sorted(index for share in shares for index in share) == list(range(60))
    work = [len(build_tree([samples[index][0] for index in share]).tokens) for share in shares]
    assert max(work) - np.mean(work) <= max(len(sample[0]) for sample in samples)
