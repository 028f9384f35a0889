"""Reads a job file: follows `extends`, applies `--set`, and finds the files that it names."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent

from millrace_client.errors import Refused
from millrace_client.paths import Gatherer, Settings, anchored

MAX_BYTES, MAX_NESTING, MAX_VALUES = 2**19, 32, 20_000


@dataclass(frozen=True)
class JobFile:
    """Data and code are named relative to the job file; `files` says where each is."""

    settings: Settings
    files: dict[str, Path]


def load_job(path: str | Path, overrides: Sequence[str] = (), send_models: bool = True) -> JobFile:
    """Each override is `a.b=value`, with a value in YAML and paths from the current folder.

    Unless `send_models`, a model folder is named by its path, for a server on this machine.
    """
    path = Path(path)
    return compose_job(path, read_settings(path), overrides, {}, send_models)


def compose_job(
    path: Path, base: Settings, overrides: Sequence[str], last: Settings, send_models: bool
) -> JobFile:
    """The overrides over `base`, and `last` over both. The two were written in the file `path`."""
    root = path.parent.resolve()
    settings = _extended(base, path, root, ())
    for override in overrides:
        settings = _merge(settings, _layer(override, root))
    settings = _merge(settings, _extended(last, path, root, ()))
    settings.setdefault("name", path.stem)
    gatherer = Gatherer(root, send_models, {})
    return JobFile(gatherer.gather(settings), gatherer.files)


def amend_job(settings: Settings, overrides: Sequence[str], send_models: bool = True) -> JobFile:
    """A stored job with overrides. Only the files that those name are sent again."""
    gatherer = Gatherer(Path.cwd(), send_models, {})
    for override in overrides:
        settings = _merge(settings, gatherer.gather(_layer(override, Path.cwd())))
    return JobFile(settings, gatherer.files)


def _layer(override: str, root: Path) -> Settings:
    key, equals, text = override.partition("=")
    if not equals or not all(parts := key.strip().split(".")) or len(parts) > MAX_NESTING:
        raise Refused(f"--set {override}: write it as a.b=value")
    layer = _parse(text, f"--set {key}")
    for part in reversed(parts):
        layer = {part: layer}
    return anchored(layer, Path.cwd(), root)


def read_settings(path: Path, children: tuple[Path, ...] = (), kind: str = "job") -> Settings:
    """One file as it is written. `children` are the files that extend it."""
    if path.resolve() in children:
        raise Refused(f"{path} extends itself")
    if len(children) > MAX_NESTING:
        raise Refused(f"{children[0]} extends more than {MAX_NESTING} files")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        named = f", which {children[-1]} extends" if children else ""
        raise Refused(f"cannot read the {kind} file {path}{named}: {error.strerror}") from None
    layer = _parse(content, str(path))
    if not isinstance(layer, dict):
        example = "model: NAME" if kind == "job" else "base: job.yaml"
        raise Refused(f"{path} must hold settings, such as `{example}`")
    return layer


def _extended(layer: Settings, path: Path, root: Path, children: tuple[Path, ...]) -> Settings:
    parent = (layer := dict(layer)).pop("extends", None)
    if not isinstance(parent, str | None):
        raise Refused(f"{path}: extends must name one file")
    base, children = {}, (*children, path.resolve())
    if parent:
        file = path.parent / parent
        base = _extended(read_settings(file, children), file, root, children)
    merged: Settings = _merge(base, anchored(layer, path.parent.resolve(), root))
    return merged


def _parse(content: str | bytes, place: str) -> Any:
    """YAML 1.2, in which `1e-6` is a number, as plain JSON values."""
    too_large = Refused(f"{place} is larger than {MAX_BYTES // 1024} KiB")
    if len(content) > MAX_BYTES:
        raise too_large
    try:
        parts, size = [], 0
        # In parts, so that aliases cannot swell a small file without limit.
        encoder = json.JSONEncoder(default=str, allow_nan=False)
        _refuse_excess(content, place)
        for part in encoder.iterencode(YAML(typ="safe", pure=True).load(content)):
            parts.append(part)
            if (size := size + len(part)) > MAX_BYTES:
                raise too_large
        return json.loads("".join(parts))
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refused(f"{place}{line}: {error.problem}") from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise Refused(f"{place} cannot be read as YAML: {error}") from None


def _refuse_excess(content: str | bytes, place: str) -> None:
    """Before anything is built, since merge keys copy what an alias stands for."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    values = 0
    for event in YAML(typ="safe", pure=True).parse(content):
        if isinstance(event, CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, AliasEvent) else 1
        if len(opened) > MAX_NESTING:
            raise Refused(f"{place} is nested more than {MAX_NESTING} deep")
        if values > MAX_VALUES:
            raise Refused(f"{place} has over {MAX_VALUES:,} values, with its aliases spelt out")


def _merge(base: Any, over: Any, place: tuple[str, ...] = ()) -> Any:
    """Mappings merge; anything else replaces. A shorthand under a mapping is spelt out first."""
    if isinstance(over, dict) and isinstance(base, str) and place:
        base = {{"algorithm": "name", "reward": "use"}.get(place[-1], "path"): base}
    if not (isinstance(over, dict) and isinstance(base, dict)):
        return over
    return base | {key: _merge(base.get(key), value, (*place, key)) for key, value in over.items()}
