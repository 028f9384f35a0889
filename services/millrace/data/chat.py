"""A model's chat template, for conversations with tools and several turns."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

from millrace.data import calls
from millrace.data.tokenizer import Vocabulary
from millrace.errors import Refusal, describe
from millrace.vocabulary import Message

Tools = Sequence[Mapping[str, Any]] | None

_MARK = "zqmark0"
_ASKED = {"role": "user", "content": "q"}
_OFFER = """You can call these tools:
{tools}
To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>"""


def call_message(content: str, made: Sequence[tuple[str, calls.Call]]) -> Message:
    """An assistant's message with these calls, each under its id."""
    listed = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, (name, arguments) in made
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if listed else {})


def _probe(arguments: dict[str, Any]) -> Message:
    return call_message("", [("c00000000", (calls.NAME, arguments))])


def with_arguments(message: Message, form: Callable[[Any], Any]) -> Message:
    functions = [(call, call["function"]) for call in message["tool_calls"]]
    made = [call | {"function": f | {"arguments": form(f["arguments"])}} for call, f in functions]
    return message | {"tool_calls": made}


@dataclass(frozen=True)
class Chat:
    """Control tokens that a tool, a program or the policy spells out are encoded as plain text."""

    vocabulary: Vocabulary
    template_args: Mapping[str, Any]

    def text(self, messages: Sequence[Message], tools: Tools) -> str:
        return str(self._apply(*self._adapted(messages, tools), tokenize=False))

    def encode(self, messages: Sequence[Message], tools: Tools) -> list[int]:
        adapted = self._adapted(messages, tools)
        return list(self._apply(*adapted, return_dict=False, sanitize_control_tokens=True))

    def continuation(self, messages: Sequence[Message], last_token: int) -> list[int]:
        """The ids that follow a sampled turn, up to the start of the next.

        They are cut from a made-up conversation, since a template may rewrite earlier turns.
        """
        results = [m for m in messages if m["role"] == "tool"]
        made = [(m.get("tool_call_id", ""), (m.get("name", "f"), {"k": _MARK})) for m in results]
        conversation = [_ASKED, call_message("" if made else _MARK, made), *messages]
        text, stops = self.text(conversation, None), self.vocabulary.stop_ids
        marks = [found.end() for found in re.finditer(_MARK, text)]
        start = marks[len(made) - 1 if 0 < len(made) <= len(marks) else 0] if marks else 0
        if end := self._turn_end.search(text, start):
            cut = end.start()
        else:  # a template of plain text
            closed = self._closed(self._spelt_out(conversation[1])).rstrip()
            cut = len(commonprefix([text, closed])) if made else start
        skipped = self.vocabulary.tokenizer.encode(text[:cut], add_special_tokens=False)
        ids = self.encode(conversation, None)[len(skipped) :]
        return ids[1:] if last_token in stops and stops.intersection(ids[:1]) else ids

    @cached_property
    def call_format(self) -> calls.CallFormat:
        if self._arguments_as is None:
            return calls.PLAIN
        if found := calls.infer(self._written):
            return found
        written = self._written(calls.ARGUMENTS)
        raise Refusal(
            f"the model writes tool calls in a form that cannot be read: {written!r:.200}"
        )

    def _apply(self, messages: Sequence[Message], tools: Tools, **options: Any) -> Any:
        options = {"add_generation_prompt": True, **self.template_args, **options}
        try:
            return self.vocabulary.tokenizer.apply_chat_template(list(messages), tools, **options)
        except Exception as error:
            raise Refusal(f"the chat template fails: {describe(error)}") from error

    def _adapted(self, messages: Sequence[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Writes into the messages whatever the template would leave out."""
        adapted = [self._spelt_out(message) for message in messages]
        if not tools or self._lists_tools:
            return adapted, tools or None
        offer = _OFFER.format(tools="\n".join(json.dumps(tool["function"]) for tool in tools))
        first, joint = adapted[0], adapted[0]["content"]
        text = f"{joint}\n\n{offer}" if first["role"] == "system" else f"{offer}\n\n{joint}"
        return [first | {"content": text}, *adapted[1:]], None

    def _spelt_out(self, message: Message) -> Message:
        made = message.get("tool_calls")
        if made and self._arguments_as:
            return with_arguments(message, self._arguments_as)
        if made:
            text = "".join(
                f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in made
            )
            return {"role": "assistant", "content": message["content"] + text}
        if message["role"] == "tool" and self._arguments_as is None:
            return {
                "role": "user",
                "content": f"<tool_response>{message['content']}</tool_response>",
            }
        return message

    @cached_property
    def _lists_tools(self) -> bool:
        schema = {"type": "object", "properties": {}}
        tool = {
            "type": "function",
            "function": {"name": _MARK, "description": "", "parameters": schema},
        }
        with suppress(Refusal):
            return _MARK in self._apply([_ASKED], [tool], tokenize=False)
        return False

    @cached_property
    def _arguments_as(self) -> Callable[[Any], Any] | None:
        """Whether the template takes a call's arguments as a mapping or as JSON, if at all."""
        forms: list[Callable[[Any], Any]] = [dict, json.dumps]
        for form in forms:
            with suppress(Refusal):
                if calls.NAME in self._closed(with_arguments(_probe(calls.ARGUMENTS), form)):
                    return form
        return None

    def _written(self, arguments: dict[str, Any]) -> str:
        """What the template writes for a message that is one call."""
        text, plain = map(
            self._closed, (self._spelt_out(_probe(arguments)), call_message(_MARK, []))
        )
        return self._turn_end.split(text[len(commonprefix([text, plain.partition(_MARK)[0]])) :])[0]

    def _closed(self, answer: Message) -> str:
        return str(self._apply([_ASKED, answer], None, tokenize=False, add_generation_prompt=False))

    @cached_property
    def _turn_end(self) -> re.Pattern[str]:
        """Matches a stop token, or the control token with which the template closes an answer."""
        vocabulary = self.vocabulary
        after = self._closed(call_message(_MARK, [])).partition(_MARK)[2]
        ends = vocabulary.tokenizer.convert_ids_to_tokens(list(vocabulary.stop_ids))
        ends += vocabulary.markers.findall(after)[:1]
        return re.compile("|".join(re.escape(end) for end in ends if end) or "(?!)")
