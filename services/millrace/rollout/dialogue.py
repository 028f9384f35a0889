"""One episode's exchanges with the policy, kept as the ids that were sampled."""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from millrace.data.calls import Call, Malformed
from millrace.data.chat import Chat, Tools, call_message
from millrace.engines.protocol import Completion
from millrace.vocabulary import Finish, Ids, Message, Sample, Thread, Trace

# Takes the tokens so far, the turn's number, its token limit, stop strings, and the episode.
Generate = Callable[[Ids, int, int, Sequence[str], object], Awaitable[Completion]]


@dataclass(frozen=True)
class Limits:
    turns: int
    tokens: int  # that the policy writes, over all turns
    turn_tokens: int
    length: int  # of one sequence


@dataclass(frozen=True)
class Reply:
    message: Message
    text: str  # all that the policy wrote
    calls: list[tuple[str, Call | Malformed]]  # with an id for each
    cut: bool
    usage: tuple[int, int]  # tokens read and written


@dataclass(eq=False)
class _Sequence:
    thread: Thread
    tokens: list[int] = field(default_factory=list)
    chosen: list[bool] = field(default_factory=list)
    turns: list[Completion] = field(default_factory=list)
    busy: bool = False


class Dialogue:
    """A request that extends an earlier exchange extends its sequence; any other starts one."""

    def __init__(self, chat: Chat, generate: Generate, limits: Limits) -> None:
        self._chat, self._generate, self._limits = chat, generate, limits
        self._sequences: list[_Sequence] = []
        self._turns = self._written = 0
        self.texts: list[str] = []
        self.finish: Finish = "stop"
        self._counts = {"tool_calls": 0.0, "tool_errors": 0.0, "tool_seconds": 0.0}

    async def reply(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply | None:
        """The policy's next message, or None once a limit has ended the episode."""
        if self.spent():
            return None
        sequence, context = self._place(messages, tools)
        read, limits = len(sequence.tokens) + len(context), self._limits
        room = min(limits.length - read, limits.tokens - self._written, limits.turn_tokens)
        if room < 1:
            self.finish = "length"
            return None
        if not sequence.turns:
            self._sequences.append(sequence)
        turn, self._turns, sequence.busy = self._turns, self._turns + 1, True
        tokens = np.array(sequence.tokens + context, np.int32)
        completion = await self._generate(tokens, turn, min(room, max_tokens or room), stop, self)
        sampled = completion.tokens.tolist()
        sequence.tokens += context + sampled
        sequence.chosen += [False] * len(context) + [True] * len(sampled)
        sequence.turns.append(completion)
        self._written += len(sampled)
        reply = self._read(sampled, turn, tools, stop)
        self.texts.append(reply.text)
        self.finish = self.finish if self.finish in ("turns", "time") else completion.finish
        sequence.thread["messages"], sequence.busy = [*messages, reply.message], False
        return replace(reply, cut=completion.finish == "length", usage=(read, len(sampled)))

    def count(self, calls: int = 0, errors: int = 0, seconds: float = 0.0) -> None:
        for name, more in zip(self._counts, (calls, errors, seconds), strict=True):
            self._counts[name] += more

    def spent(self) -> bool:
        """Whether it may have no further turn, in which case that is recorded as its end."""
        if self._turns >= self._limits.turns:
            self.finish = "turns"
        elif self._written >= self._limits.tokens:
            self.finish = "length"
        else:
            return False
        return True

    @property
    def exchange(self) -> list[Message]:
        """What followed the prompt of its last sequence."""
        thread = [sequence.thread for sequence in self._sequences if sequence.turns][-1]
        return thread["messages"][thread["opening"] :]

    def sample(self) -> Sample | None:
        """None if the policy never wrote anything."""
        if not (sequences := [sequence for sequence in self._sequences if sequence.turns]):
            return None
        turns = [turn for sequence in sequences for turn in sequence.turns]
        return Sample(
            traces=tuple(
                Trace(np.array(s.tokens, np.int32), np.array(s.chosen)) for s in sequences
            ),
            logprobs=np.concatenate([turn.logprobs for turn in turns]),
            versions=np.concatenate([turn.versions for turn in turns]),
            finish=self.finish,
            text="\n".join(self.texts),
            transcript=json.dumps([sequence.thread for sequence in sequences]),
            counts=self._counts | {"turns": len(turns)},
        )

    def _place(self, messages: Sequence[Message], tools: Tools) -> tuple[_Sequence, list[int]]:
        """The sequence to go on with, and the ids that it lacks before the policy's turn."""
        gists = list(map(_gist, messages))
        for sequence in (each for each in reversed(self._sequences) if not each.busy):
            known = sequence.thread["messages"]
            extended = len(known) < len(gists) and gists[: len(known)] == list(map(_gist, known))
            if extended and sequence.thread["tools"] == tools:
                return sequence, self._chat.continuation(
                    messages[len(known) :], sequence.tokens[-1]
                )
        thread = Thread(messages=list(messages), tools=tools, opening=len(messages))
        return _Sequence(thread), self._chat.encode(messages, tools)

    def _read(self, sampled: list[int], turn: int, tools: Tools, stop: Sequence[str]) -> Reply:
        vocabulary = self._chat.vocabulary
        content = text = vocabulary.decode(sampled)
        found: list[Call | Malformed] = []
        if tools:
            form = self._chat.call_format
            before, found = form.split(vocabulary.decode(sampled, control=True))
            found = found if form.typed else [_typed(call, tools) for call in found]
            if found and not any(isinstance(call, Malformed) for call in found):
                content = vocabulary.markers.sub("", before).strip()
        for ending in stop:
            content = content.partition(ending)[0]
        # Nine letters and digits, as some templates demand.
        calls = [(f"c{turn:04d}{index:04d}", call) for index, call in enumerate(found)]
        sound = [(id, call) for id, call in calls if not isinstance(call, Malformed)]
        return Reply(call_message(content, sound), text, calls, False, (0, 0))


def _gist(message: Message) -> object:
    """What must be unchanged for a message to count as the same."""
    calls = [
        (c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls") or ()
    ]
    return message["role"], message["content"].strip(), calls


def _typed(call: Call | Malformed, tools: Sequence[Any]) -> Call | Malformed:
    """Values that were written as bare text, as JSON wherever the tool does not want text."""
    if isinstance(call, Malformed):
        return call
    name, arguments = call[0], dict(call[1])
    for tool in (each["function"] for each in tools if each["function"].get("name") == name):
        for key, schema in tool.get("parameters", {}).get("properties", {}).items():
            if key in arguments and "string" not in json.dumps(
                schema.get("anyOf", schema.get("type"))
            ):
                with suppress(ValueError, RecursionError):
                    arguments[key] = json.loads(arguments[key])
    return name, arguments
