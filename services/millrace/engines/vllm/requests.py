"""One sample or one scoring, as a request to vLLM: token ids in, token ids out."""

import uuid
from typing import Any

import numpy as np
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams

from millrace import pulse
from millrace.engines.protocol import Completion, Request
from millrace.models.policy import UNKNOWN_LOGPROB
from millrace.vocabulary import Finish, Floats, Trace

_PULSE_TOKENS = 64  # a long sample is heard from this often, so that it is not taken for a stall


async def sample(
    llm: Any, request: Request, seed: int, salt: str, adapter: Any, version: int
) -> Completion:
    """Under an adapter every token is of `version`; otherwise vLLM says which each is of."""
    parameters = SamplingParams(
        temperature=request.temperature,
        top_p=1.0,
        top_k=0,
        seed=seed,
        max_tokens=request.max_tokens,
        logprobs=0,
        # Otherwise the ids in the model's generation_config.json would stop it too.
        ignore_eos=True,
        stop_token_ids=[i for i in request.stop_ids if i < llm.model_config.get_vocab_size()],
        detokenize=False,
        output_kind=RequestOutputKind.CUMULATIVE,
        stream_interval=1 if request.stops else _PULSE_TOKENS,
    )
    name, prompt = uuid.uuid4().hex, tokens_input(request.tokens.tolist(), cache_salt=salt)
    tokens: list[int] = []
    stopped = False
    async for result in llm.generate(prompt, parameters, name, lora_request=adapter):
        pulse.beat()
        (output,) = result.outputs
        for token in () if stopped else output.token_ids[len(tokens) :]:
            tokens.append(token)
            if stopped := request.ends(tokens):
                if not result.finished:
                    await llm.abort(name)
                break
    if not stopped and output.finish_reason != "length":
        raise RuntimeError(f"vLLM ended a sample with the reason {output.finish_reason!r}")
    versions = np.full(len(tokens), version, np.int32)
    for span in output.weight_versions if adapter is None else ():
        versions[span.start : span.end] = int(span.version)
    logprobs = [found[token].logprob for token, found in zip(tokens, output.logprobs, strict=False)]
    finish: Finish = "stop" if stopped else "length"
    return Completion(np.array(tokens, np.int32), np.array(logprobs, np.float32), versions, finish)


async def score(llm: Any, trace: Trace, salt: str) -> Floats:
    known = trace.tokens < llm.model_config.get_vocab_size()
    tokens, first = np.where(known, trace.tokens, 0).astype(np.int32), int(trace.chosen.argmax())
    parameters = SamplingParams(
        max_tokens=1,
        temperature=0.0,
        detokenize=False,
        prompt_logprob_token_ids=tokens[first:, None],
        prompt_logprob_start=first - 1,
        skip_reading_prefix_cache=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    prompt = tokens_input(tokens.tolist(), cache_salt=salt)
    (result,) = [each async for each in llm.generate(prompt, parameters, uuid.uuid4().hex)]
    pulse.beat()
    scores = np.where(known[first:], result.prompt_token_id_logprobs[:, 0], UNKNOWN_LOGPROB)
    return np.asarray(scores[trace.chosen[first:]], np.float32)
