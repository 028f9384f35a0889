"""Tiny real models, and their plain `transformers` results to hold the fast paths to."""

import string

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from millrace.engines.host_copy import HostCopy, Slot
from millrace.engines.protocol import Version
from millrace.vocabulary import Group, ModelSpec, Sample, Ticket, Trace

SPECIAL = ["<end>", "<begin>", "<turn>"]
CHARACTERS = string.ascii_lowercase + string.digits + " .:?\nAF"
SIZE = len(SPECIAL) + len(CHARACTERS)
TEMPLATE = (
    "<begin>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>{% endfor %}"
    "{% if think is defined and not think %}no.{% endif %}a:"
)
# Like those of reasoning models, it drops the reasoning of every turn but the last.
AGENT_TEMPLATE = (
    "<begin>{% if tools %}tools:{{ tools | map(attribute='function.name') | join(',') }}<turn>"
    "{% endif %}{% for m in messages %}{{ m.role[0] }}:"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<turn>\n{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}
ARCHITECTURES = {
    "llama": SHAPE | {"tie_word_embeddings": True},
    "qwen3": SHAPE | {"tie_word_embeddings": False, "vocab_size": SIZE + 18},
    "qwen2": SHAPE | {"tie_word_embeddings": False},
    "qwen3_moe": SHAPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm2": SHAPE | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "gemma2": SHAPE
    | {"sliding_window": 5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "initializer_range": 0.2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}
UNPACKED = {"mamba", "lfm2"}
CPU = torch.device("cpu")


def make_model(
    folder, kind="llama", seed=0, template=TEMPLATE, characters=CHARACTERS, stops=0, **changes
):
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *characters])}
    core = Tokenizer(models.BPE(vocabulary, merges=[]))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing("<begin> $A", None, [("<begin>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<end>",
        pad_token="<end>",
        bos_token="<begin>",
        extra_special_tokens=["<turn>"],
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    ids = {
        "vocab_size": len(vocabulary),
        "eos_token_id": stops,
        "pad_token_id": 0,
        "bos_token_id": 1,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **ids | ARCHITECTURES[kind] | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def make_talker(folder, phrases, kind="llama", **changes):
    """A random model that often ends its turn, and often writes one of the phrases.

    Each is a token, which no text is ever encoded as, so a round trip through text would show.
    """
    changes |= {"tie_word_embeddings": False}
    characters = [*string.printable[:-3], *phrases]
    make_model(
        folder, kind, template=AGENT_TEMPLATE, characters=characters, stops=[0, 2], **changes
    )
    model = AutoModelForCausalLM.from_pretrained(folder)
    favoured = [2, *range(len(SPECIAL) + len(characters))[-len(phrases) :]]
    with torch.no_grad():
        # One large feature that every state has, and that the head reads as a bias.
        model.get_input_embeddings().weight[:, 0] = 30
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(torch.randn_like(head.weight) * 0.2)
        head.weight[:, 0] = 0
        head.weight[favoured, 0] = 0.9
        head.weight[2, 0] = 0.9 + 0.07 * len(phrases) ** 0.5
    model.save_pretrained(folder)
    return folder


def exact_spec(folder, **changes):
    return ModelSpec(str(folder), weights_dtype="float32", **changes)


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def plain_table(model, trace, temperature=1.0):
    """Log-probs [T, V] at the chosen positions, from the trace run alone."""
    logits = model(torch.tensor(trace.tokens, dtype=torch.long)[None]).logits[0, :-1]
    return (logits / temperature).log_softmax(-1)[torch.tensor(trace.chosen[1:])]


def plain_logprobs(model, trace, temperature=1.0):
    chosen = torch.tensor(trace.tokens[trace.chosen], dtype=torch.long)
    return plain_table(model, trace, temperature).gather(1, chosen[:, None])[:, 0]


def version_of(number, tensors):
    copy = HostCopy(
        [Slot(n, str(t.dtype).removeprefix("torch."), t.shape) for n, t in tensors.items()]
    )
    for name, tensor in tensors.items():
        copy.tensors[name].copy_(tensor.detach())
    return Version(number, copy)


def random_ids(random, low, high):
    return random.integers(0, SIZE, random.integers(low, high + 1)).astype(np.int32)


def random_traces(random, size=4, prompt=(1, 12), holes=False):
    """One group. It shares a start with every other, and two of its samples begin alike."""
    start = np.r_[np.int32([1, 7, 8]), random_ids(random, *prompt)]
    completions = [random_ids(random, 1, 9) for _ in range(size)]
    completions[-1] = np.r_[completions[0], completions[-1]]
    traces = [Trace.of(start, completion) for completion in completions]
    for trace in traces if holes else ():
        trace.chosen[len(start) + 1 :] &= random.random(len(trace.chosen) - len(start) - 1) < 0.7
    return traces


def sample_of(trace, reward=None, logprobs=None, **fields):
    size = int(trace.chosen.sum())
    logprobs = np.full(size, -1.0) if logprobs is None else logprobs
    fields = {"finish": "stop", "text": ""} | fields
    return Sample((trace,), np.float32(logprobs), np.zeros(size, np.int32), reward=reward, **fields)


def group_of(number, rewards=(0.0, 1.0), agent="default", evaluation=None, **fields):
    traces = random_traces(np.random.default_rng(number), len(rewards))
    samples = tuple(map(sample_of, traces, rewards))
    return Group(Ticket(number, evaluation), agent, samples, **fields)
