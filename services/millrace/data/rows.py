"""What a record means: its prompt and its agent, as we, TRL, verl or NeMo Gym write them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from string import Formatter
from typing import Any

from millrace.errors import Refusal
from millrace.vocabulary import Message, conversation

MAX_NESTING = 64
_OWN_FIELDS = ("prompt", "answer", "agent")
_MEDIA_FIELDS = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_TEXT_ONLY = "Millrace trains on text only"


@dataclass(frozen=True)
class Row:
    source: str
    within: str  # such as "line 7"
    json: str  # the record, as rewards get it
    prompt: str | list[Message]
    agent: str
    tools: list[dict[str, Any]] | None = None  # schemas for the chat template

    @property
    def place(self) -> str:
        return f"{self.source}, {self.within}"


@dataclass(frozen=True)
class Layout:
    """`columns` says where a record keeps its `prompt`, `answer` or `agent`."""

    agent: str | None = None  # for rows that name none
    columns: Mapping[str, str] = field(default_factory=dict)
    template: str | None = None

    @property
    def key_column(self) -> str:
        """One that a spreadsheet must have."""
        return self.columns.get("prompt") or [*template_fields(self.template or ""), "prompt"][0]

    def read(self, source: str, within: str, text: str) -> Row:
        try:
            written = _parse(text)
            record = written | self._mapped(written)
            for name in _MEDIA_FIELDS:
                if record.get(name):
                    raise ValueError(f"field {name!r} holds media, and {_TEXT_ONLY}")
            prompt, tools = self._prompt(record)
            text = text if record == written else json.dumps(record)
            return Row(source, within, text, prompt, self._agent(record), tools)
        except ValueError as error:
            raise Refusal(f"{source}, {within}: {error}") from None

    def _mapped(self, record: dict[str, Any]) -> dict[str, Any]:
        spelt = {key.strip().lower(): key for key in record}
        found = {n: record[spelt[n]] for n in _OWN_FIELDS if n in spelt and n not in record}
        return found | {name: _value(record, column) for name, column in self.columns.items()}

    def _prompt(self, record: dict[str, Any]) -> tuple[str | list[Message], Any]:
        if self.template is not None:
            return _filled(self.template, record), as_tools(record.get("tools"))
        request = record.get("responses_create_params")
        if "prompt" in record or not isinstance(request, dict):
            prompt = _messages(_value(record, "prompt"), "prompt")
            return prompt, as_tools(record.get("tools"))
        prompt = _messages(request.get("input"), "responses_create_params.input")
        if instructions := request.get("instructions"):
            prompt = [{"role": "system", "content": instructions}, *conversation(prompt)]
        return prompt, as_tools(request.get("tools"))

    def _agent(self, record: dict[str, Any]) -> str:
        reference = record.get("agent_ref")
        named = {
            "agent": record.get("agent"),
            "agent_ref.name": reference.get("name") if isinstance(reference, dict) else reference,
            "": self.agent,
            "data_source": record.get("data_source"),
        }
        for place, name in named.items():
            if name is not None and name != "":
                if not isinstance(name, str) or not name.isprintable():
                    raise ValueError(f"field {place!r} must be a name, not {name!r:.80}")
                return name.strip()
        return "default"


def template_fields(template: str) -> list[str]:
    """Raises ValueError unless every pair of braces names a field or is doubled."""
    parts = list(Formatter().parse(template))
    if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
        raise ValueError("braces must hold a field's name")
    return [name for _, name, _, _ in parts if name]


def nesting(value: object) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
    return depth


def _parse(text: str) -> dict[str, Any]:
    too_deep = ValueError(f"the row is nested more than {MAX_NESTING} deep")
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"not JSON ({fault}); each line must hold one whole object") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(record, dict):
        raise ValueError(f"a row must be one JSON object, not a {type(record).__name__}")
    if text.count("{") + text.count("[") > MAX_NESTING and nesting(record) > MAX_NESTING:
        raise too_deep
    return record


def _value(record: dict[str, Any], name: str) -> Any:
    """A field by its name in any letter case, or by a path with dots."""
    if name in record:
        return record[name]
    found: Any = record
    for part in [name] if name.lower() in map(str.lower, record) else name.split("."):
        keys = [key for key in found if key.lower() == part.lower()] if type(found) is dict else []
        if not keys:
            hint = ". Name its column in columns.prompt" if name == "prompt" else ""
            raise ValueError(f"field {name!r} is missing; the row has {list(record)!r:.200}{hint}")
        found = found[part if part in keys else keys[0]]
    return found


def _filled(template: str, record: dict[str, Any]) -> str:
    text = ""
    for literal, name, _, _ in Formatter().parse(template):
        if (value := _value(record, name) if name else "") is None:
            raise ValueError(f"field {name!r} is null, and the template needs it")
        text += literal + (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        )
    return text


def _messages(prompt: object, name: str) -> str | list[Message]:
    if not prompt or not isinstance(prompt, str | list):
        raise ValueError(f"field {name!r} must be text or a list of messages, not {prompt!r:.80}")
    if isinstance(prompt, str):
        return prompt
    return [as_message(each, f"field '{name}[{index}]") for index, each in enumerate(prompt)]


def as_message(given: object, place: str) -> Message:
    """With plain text as its content, and without the nulls that Parquet fills gaps with."""
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ValueError(f"{place}' must be a message with a 'role' and a 'content'")
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    if message.get("tool_calls"):
        message["tool_calls"] = _calls(message["tool_calls"], place)
    content = message.setdefault("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        for part in content:
            if not isinstance(part.get("text"), str):
                raise ValueError(f"{place}.content' holds {part.get('type')!r}, and {_TEXT_ONLY}")
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise ValueError(f"{place}.content' must be text, not {content!r:.80}")
    return message


def _calls(given: Any, place: str) -> list[dict[str, Any]]:
    """Templates take the arguments as a mapping, and the OpenAI API has them as JSON text."""
    try:
        calls = [call | {"function": dict(call["function"])} for call in given]
        for function in (call["function"] for call in calls):
            arguments = function.get("arguments") or {}
            function["arguments"] = json.loads(arguments) if type(arguments) is str else arguments
            function["name"] = str(function["name"])
    except KeyError, TypeError, ValueError:
        raise ValueError(f"{place}.tool_calls' must each have a function's name and JSON") from None
    return calls


def as_tools(given: object) -> list[dict[str, Any]] | None:
    """Schemas in the form of chat completions, which is the one that templates take."""
    if not (isinstance(given, list) and all(isinstance(tool, dict) for tool in given)):
        return None
    kept = ("name", "description", "parameters")
    return [
        tool
        if "function" in tool
        else {"type": "function", "function": {key: tool[key] for key in kept if key in tool}}
        for tool in given
    ] or None
