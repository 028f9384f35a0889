"""Lets vLLM's CUDA wheel run on a CPU, by standing in for the kernels that it lacks there.

The scheduler, prefix cache, loaders, LoRA and sampler stay vLLM's own. The names replaced here are
private, which is why vLLM's version is pinned.
"""

import torch
from vllm import _cpu_ops
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """Caches are [block, head, offset, dim]; a negative slot is padding."""
    real, size = slots >= 0, key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[real] // size, :, slots[real] % size] = new[: len(slots)][real]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **call):
    """A request's queries are the last of its sequence."""
    edges, size, cap = query_start_loc.tolist(), key_cache.shape[2], call["softcap"]
    window = call["sliding_window"] if call["sliding_window"] > 0 else 2**30
    for index, length in enumerate(seq_lens.tolist()):
        rows, places = slice(*edges[index : index + 2]), torch.arange(length)
        blocks = block_table[index][places // size].long()
        key, value = (
            cache[blocks, :, places % size].repeat_interleave(query.shape[1] // cache.shape[1], 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[rows], key) * call["scale"]
        scores = (scores / cap).tanh() * cap if cap else scores
        back = places[length - len(query[rows]) :, None] - places
        weights = scores.where((back >= 0) & (back < window), -torch.inf).softmax(-1)
        output[rows] = torch.einsum("hqk,khd->qhd", weights, value)


def mix_experts(output, hidden, gate_up, down, _gate_up_bias, _down_bias, weights, experts, *_):
    gate, up = torch.einsum("nh,nkih->nki", hidden, gate_up[experts.long()]).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up
    output.copy_(torch.einsum("nk,nki,nkhi->nh", weights, inner, down[experts.long()]))


torch.ops._C.cpu_fused_moe = mix_experts
torch.ops._C.prepack_moe_weight = lambda weight, output, _: output.copy_(weight)
torch.ops._C.gelu_new = None  # looked up, but not called on this platform
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = attend
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
torch.ops._C.init_cpu_memory_env = lambda _: None
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch


class Worker(CPUWorker):
    pass
