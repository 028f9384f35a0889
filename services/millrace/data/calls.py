"""How a model writes a tool call, learnt from how its chat template writes one."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

Call = tuple[str, dict[str, Any]]

# What the template is asked to write. Nothing else in its output can look like these.
NAME, ARGUMENTS = "zqname", {"zqkeya": "zqvaluea", "zqkeyb": "zqvalueb"}
_AWKWARD = {"zqkeya": 7, "zqkeyb": "a <b>,\n  c"}
_NAME = r"([\w.-]+)"


class Malformed(ValueError):
    pass


@dataclass(frozen=True)
class CallFormat:
    """`read` takes the text after `opener`. With no opener, a call is the whole message."""

    opener: str
    read: Callable[[str], list[Call]]
    typed: bool = True  # False if every value is written as bare text

    def split(self, text: str) -> tuple[str, list[Call | Malformed]]:
        """The text before the first call, and each call. Reasoning holds no calls."""
        thought, end, said = text.rpartition("</think>")
        if "<think>" in said:
            return text, []
        if self.opener:
            before, *parts = said.split(self.opener)
        else:
            before, parts = ("", [said]) if re.match(r'[\s\[]*\{\s*"name"', said) else (said, [])
        found: list[Call | Malformed] = []
        for part in parts:
            try:
                found += self.read(part)
            except (ValueError, RecursionError) as error:
                found.append(Malformed(f"the tool call cannot be read: {error}"))
        return thought + end + before, found


def infer(write: Callable[[dict[str, Any]], str]) -> CallFormat | None:
    """`write` gives an assistant's message that calls NAME with some arguments, and no more."""
    for candidate in _candidates(write(ARGUMENTS).rpartition("</think>")[2]):
        expected = _AWKWARD if candidate.typed else {k: str(v) for k, v in _AWKWARD.items()}
        if candidate.split(write(_AWKWARD))[1] == [(NAME, expected)]:
            return candidate
    return None


def _candidates(written: str) -> Iterator[CallFormat]:
    before, _, after = written.partition(NAME)
    if "{" in before:
        yield CallFormat(before[: before.index("{")].rstrip("[ \n").strip(), _objects)
    # A wrapper around all the calls may stand before the first, so the last tag is the opener.
    opener = re.findall(r"<?[^<\s]*\Z", before.rstrip())[0]
    if opener and "{" in after:
        yield CallFormat(opener, _named_object)
    if opener and after.startswith("("):
        yield CallFormat(opener.removesuffix("["), _python)
    pieces = re.split("|".join(word for pair in ARGUMENTS.items() for word in pair), after)
    if opener and len(pieces) == 5:
        first, assignment, between, _, last = pieces
        start = commonprefix([first[::-1], between[::-1]])[::-1]
        stop = commonprefix([between, last])
        pair = f"{_loose(start)}{_NAME}{_loose(assignment)}(.*?)(?=\\n?{_loose(stop)})"
        yield CallFormat(opener, _Pairs(re.compile(pair, re.DOTALL)), typed=False)


def _loose(literal: str) -> str:
    """Matches it with any white space inside, and at most its own line end after it."""
    return r"\s*".join(map(re.escape, literal.split())) + r"\n?" * literal.endswith("\n")


def _json_at(text: str, opening: str) -> Any:
    if not (start := re.search(opening, text)):
        raise Malformed("it has no JSON object")
    return json.JSONDecoder(strict=False).raw_decode(text, start.start())[0]


def _objects(text: str) -> list[Call]:
    """`{"name": ..., "arguments": {...}}`, or a list of those."""
    found, calls = _json_at(text, r"[\[{]"), []
    for each in found if isinstance(found, list) and found else [found]:
        if not isinstance(each, dict) or not isinstance(each.get("name"), str):
            raise Malformed('it must be a JSON object with a "name"')
        arguments = each.get("arguments", each.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise Malformed("its arguments must be a JSON object")
        calls.append((each["name"], arguments))
    return calls


def _python(text: str) -> list[Call]:
    """`name(key=value)`: one a line, or in a list."""
    try:
        body: Any = ast.parse(text[: text.rfind(")") + 1].strip().lstrip("[")).body
        nodes = [node for line in body for node in getattr(line.value, "elts", [line.value])]
        if not nodes or any(node.args for node in nodes):
            raise Malformed("it must name each argument")
        found = [(n.func.id, {k.arg: ast.literal_eval(k.value) for k in n.keywords}) for n in nodes]
        return [(name, json.loads(json.dumps(arguments))) for name, arguments in found]
    except SyntaxError, AttributeError, TypeError, MemoryError:
        raise Malformed("it must be written as name(key=value)") from None


def _name_in(text: str) -> str:
    if not (name := re.match(rf"\s*{_NAME}", text)):
        raise Malformed("it names no tool")
    return name[1]


def _named_object(text: str) -> list[Call]:
    """The name, then the arguments as JSON."""
    return [(_name_in(text), _json_at(text, r"\{"))]


@dataclass(frozen=True)
class _Pairs:
    """The name, then each argument between tags."""

    pair: re.Pattern[str]

    def __call__(self, text: str) -> list[Call]:
        return [(_name_in(text), dict(self.pair.findall(text)))]


# For a template that knows nothing of tools.
PLAIN = CallFormat("<tool_call>", _objects)
