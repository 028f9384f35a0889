"""Episodes on the torch engine, with their code in child processes."""

import asyncio
import json
from contextlib import nullcontext

import numpy as np
import pytest

from millrace.engines.torch.engine import TorchEngine
from millrace.errors import Refusal
from millrace.job.checks import renderer_for
from millrace.job.code import running_code
from millrace.models.policy import Policy
from millrace.rollout.episodes import Episodes
from millrace.rollout.gateway import Gateway
from millrace.rollout.play import Player
from millrace.rollout.sampler import Sampler
from millrace.vocabulary import EngineSpec, Prompt, Ticket
from tests import tiny
from tests.engines.contract import offer
from tests.support import inputs_of, job_with

CALLS = {
    '{"name": "add", "arguments": {"a": 1, "b": "2"}}': "13",
    '{"name": "add", "arguments": {"a": "x"}}': "Error: a: Input should be a valid integer",
    '{"name": "add", "arguments": {"a": 0}}': "Error: ZeroDivisionError: division by zero",
    '{"name": "nap"}': "Error: nap did not answer within 1 s",
    '{"name": "long"}': "aaaa",
    '{"name": "other"}': "Error: there is no tool 'other'; there is add, nap, long",
    '{"name": oops': "Error: the tool call cannot be read",
}
CODE = """
import asyncio, json, time
import openai

def add(a: int, row: dict, b: int = 0) -> int:
    "Adds.\\n\\nArgs:\\n    a: The first."
    return a // a * a + b + row["ten"] if a else 1 / 0

async def nap():
    await asyncio.sleep(99)

def long() -> str:
    return "a" * 9999 + "<turn>"

def untyped(a):
    pass

def reward(completion, row, messages):
    assert "Error" not in completion
    return sum(message["role"] == "tool" for message in messages)

class Count:
    def reset(self, row):
        self.row, self.turn = row, 0
        return "go", {}

    async def step(self, action):
        self.turn += 1
        await asyncio.sleep(self.row.get("nap", 0) * (self.turn > 1))
        reward = {"reward": 1 / self.row.get("divisor", 1), "steps": 1, "feedback": f"f{self.turn}"}
        return f"turn {self.turn} " * self.row.get("width", 1), reward, self.turn == 8

KEYS = []

async def play(endpoint, row):
    client = openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key)
    KEYS.append(endpoint.api_key)

    async def ask(messages, **options):
        wild = {"temperature": 0, "top_p": 0.01, "seed": 1, "max_tokens": 9999}
        return await client.chat.completions.create(model="m", messages=messages, **wild | options)

    messages = [{"role": "user", "content": [{"type": "text", "text": "one"}]}]
    messages += [(await ask(messages)).choices[0].message, {"role": "user", "content": "two"}]
    tools = [{"type": "function", "function": {"name": "add"}}]
    await ask(messages, max_tokens=1)
    async with client.chat.completions.stream(
        model="any", messages=[{"role": "user", "content": "anew"}], tools=tools
    ) as stream:
        streamed = (await stream.get_final_completion()).choices[0].message
    for _ in range(row.get("more", 0)):
        last = await ask([{"role": "user", "content": "more"}])
        assert last.choices[0].finish_reason == "length" and not last.choices[0].message.content
    try:
        await client.with_options(api_key=KEYS[0] if row.get("steal") else "guess").models.list()
        return None
    except openai.AuthenticationError:
        return {"reward": 1, "calls": len(streamed.tool_calls or ())}
"""


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    phrases = [*(f"<call>{call}</call>" for call in CALLS), "<think>hm</think>"]
    return tiny.make_talker(
        tmp_path_factory.mktemp("talker"), phrases, max_position_embeddings=2048
    )


@pytest.fixture
def play(talker, tmp_path):
    """Gives a group for each row, once every log-prob has been held to a plain forward pass."""
    (tmp_path / "own.py").write_text(CODE)
    plain, inputs = tiny.plain_model(talker), inputs_of(tmp_path)

    async def groups(job, rows, samples, max_tokens):
        engine = TorchEngine(EngineSpec(tiny.exact_spec(talker)), tiny.CPU)
        renderer = renderer_for(job, inputs)
        async with (
            running_code(job, inputs, {}, tmp_path) as code,
            (gateway := Gateway()).serving(),
        ):
            run.schemas, found = code.schemas(job.agent("default")), []
            episodes = Episodes(job, Sampler(engine), Player(code, renderer, gateway, -1), 2048)
            with engine.serving(nullcontext):
                offer(engine, 0, plain)
                for number, row in enumerate(rows):
                    asked = (
                        json.dumps(row | {"ten": 10}),
                        np.int32([1]),
                        samples,
                        max_tokens,
                        0.7,
                        0,
                    )
                    found.append(
                        await episodes.group(
                            Prompt(Ticket(number), "default", *asked, '{"prompt": "q"}')
                        )
                    )
        return found

    def run(agent, *rows, samples=4, max_tokens=200):
        job = job_with(model=str(talker), reward="own.py:reward", agents={"default": agent})
        found = asyncio.run(groups(job, rows or [{}], samples, max_tokens))
        for sample in (sample for group in found for sample in group.samples):
            direct = [tiny.plain_logprobs(plain, trace, 0.7).detach() for trace in sample.traces]
            np.testing.assert_allclose(sample.logprobs, np.concatenate(direct), atol=1e-4)
        return found

    return run


def threads(sample):
    return [thread["messages"] for thread in json.loads(sample.transcript)]


def test_each_call_gets_its_result_or_its_error_as_text_that_is_not_trained(play, talker):
    tools = ["own.py:add", "own.py:nap", "own.py:long"]
    (group,) = play(
        {"tools": tools, "max_turns": 3, "tool_timeout": 1, "max_output": 90}, samples=24
    )
    assert play.schemas[0]["function"] == {
        "name": "add",
        "description": "Adds.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The first."},
                "b": {"type": "integer", "default": 0},
            },
            "required": ["a"],
        },
    }
    results = set()
    decode = renderer_for(
        job_with(model=str(talker)), inputs_of(talker)
    ).vocabulary.tokenizer.decode
    for sample in group.samples:
        ((trace,), (messages,)) = sample.traces, threads(sample)
        own = [message["content"] for message in messages if message["role"] == "tool"]
        results.update(own)
        if sample.finish == "length":  # the last results found no room
            continue
        assert sample.reward == len(own) == sample.counts["tool_calls"]
        assert sample.counts["tool_errors"] == sum(text.startswith("Error") for text in own)
        unchosen = decode(trace.tokens[~trace.chosen])
        assert unchosen.startswith("<begin>tools:add,nap,long<turn>u:q<turn>\na:")
        assert all(f"t:{text}<turn>" in unchosen for text in own)
        assert (trace.tokens[~trace.chosen] == 2).sum() == 2 + len(own)
    assert all(any(text.startswith(start) for text in results) for start in CALLS.values())
    assert max(map(len, results)) < 130
    assert {sample.finish for sample in group.samples} >= {"stop", "turns"}
    assert any(
        "<think>hm</think>" in threads(s)[0][1]["content"] and s.counts["turns"] > 1
        for s in group.samples
    )


def test_each_limit_ends_an_episode_with_its_reason(play):
    game = {"environment": "own.py:Count"}
    (whole,) = play(game, max_tokens=3)
    for sample in whole.samples:
        assert (sample.reward, sample.extra, sample.counts["turns"]) == (8, {"steps": 8}, 8)
        assert [m["content"] for m in threads(sample)[0][:3:2]] == ["q\n\ngo", "turn 1 "]
        assert sample.traces[0].longest_turn <= 3 < len(sample.logprobs)
        assert sample.feedback.split() == [f"f{turn}" for turn in range(1, 9)]
    for limit, row, finish, reward in [
        ({"max_turns": 2}, {}, "turns", 2),
        ({"episode_tokens": 1}, {}, "length", 1),
        ({"max_length": 50}, {"width": 9}, "length", 1),
        ({"timeout": 3}, {"nap": 99}, "time", 1),
        ({"tool_timeout": 1}, {"nap": 99}, "time", -1),
    ]:
        (group,) = play(game | limit, row, samples=1, max_tokens=3)
        assert [(each.finish, each.reward) for each in group.samples] == [(finish, reward)]


def test_an_environment_that_fails_leaves_its_sample_unscored(play):
    (group,) = play({"environment": "own.py:Count", "reward": "own.py:reward"}, {"divisor": 0})
    assert {(sample.reward, sample.mishap) for sample in group.samples} == {(None, "error")}
    assert "ZeroDivisionError" in group.error


def test_what_turns_share_is_computed_once(play, monkeypatch):
    computed, run = [], Policy.run
    monkeypatch.setattr(
        Policy, "run", lambda s, tokens, *a: computed.append(len(tokens)) or run(s, tokens, *a)
    )
    (group,) = play({"environment": "own.py:Count"}, {"width": 9}, max_tokens=3)
    assert sum(computed) < sum(len(sample.traces[0].tokens) for sample in group.samples)


def test_a_programs_calls_extend_a_sequence_or_start_another(play):
    agent = {"program": "own.py:play", "max_turns": 3}
    plain, stolen, once_over, twice_over = play(
        agent, {}, {"steal": True}, {"more": 1}, {"more": 2}, samples=6
    )
    for sample in (*plain.samples, *stolen.samples):
        first, second = threads(sample)
        assert [m["content"] for m in first[::2]] + [second[0]["content"]] == ["one", "two", "anew"]
        assert (sample.reward, sample.counts["turns"], len(sample.traces)) == (1, 3, 2)
        assert sample.extra["calls"] == len(second[1].get("tool_calls", ()))
    assert any(sample.extra["calls"] for sample in plain.samples)
    assert len({sample.text for sample in plain.samples}) > 3
    assert {(sample.finish, sample.reward) for sample in once_over.samples} == {("turns", 1)}
    assert "the episode is out of turns" in twice_over.error


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"tools": "own.py:untyped"}, "a must be a named parameter with a type"),
        ({"environment": "own.py:add"}, "must be a class with reset"),
        ({"program": "own.py:nap"}, "must take two arguments"),
        ({"max_turns": 2}, "agents.default.max_turns: has no effect"),
        ({"program": "own.py:play", "tools": "python"}, "brings its own tools"),
    ],
)
def test_an_agent_that_cannot_play_is_refused(play, agent, message):
    with pytest.raises(Refusal, match=message):
        play(agent)
