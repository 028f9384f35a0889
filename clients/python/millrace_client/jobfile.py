"""Reads a job file: follows `extends`, applies `--set`, and finds the files that it names."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from millrace_client.errors import Refused

MAX_BYTES = 2**19

Settings = dict[str, Any]
Change = Callable[[str], str]


@dataclass(frozen=True)
class JobFile:
    """Data and code are named relative to the job file; `files` says where each is."""

    settings: Settings
    files: dict[str, Path]


def load_job(path: str | Path, overrides: Sequence[str] = ()) -> JobFile:
    """Each override is `a.b=value`, with a value in YAML and paths from the current folder."""
    path = Path(path)
    root = path.parent.resolve()
    settings = _read(path, root, ())
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.split(".")):
            raise Refused(f"--set {override}: write it as a.b=value")
        layer = _parse(text, f"--set {key}")
        for part in reversed(key.strip().split(".")):
            layer = {part: layer}
        settings = _merge(settings, _anchor(layer, Path.cwd(), root))
    settings.setdefault("name", path.stem)
    files: dict[str, Path] = {}

    def collect(name: str) -> str:
        files[name] = Path(os.path.normpath(root / name))
        if not files[name].is_file():
            raise Refused(f"{path} names {name}, but there is no file {files[name]}")
        return name

    return JobFile(_map_paths(settings, collect, str), files)


def _read(path: Path, root: Path, children: tuple[Path, ...]) -> Settings:
    if path.resolve() in children:
        raise Refused(f"{path} extends itself")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        named = f", which {children[-1]} extends" if children else ""
        raise Refused(f"cannot read the job file {path}{named}: {error.strerror}") from None
    layer = _parse(content, str(path))
    if not isinstance(layer, dict):
        raise Refused(f"{path} must hold settings, such as `model: NAME`")
    parent = layer.pop("extends", None)
    if not isinstance(parent, str | None):
        raise Refused(f"{path}: extends must name one file")
    base = _read(path.parent / parent, root, (*children, path.resolve())) if parent else {}
    merged: Settings = _merge(base, _anchor(layer, path.parent.resolve(), root))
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


def _merge(base: Any, over: Any, place: tuple[str, ...] = ()) -> Any:
    """Mappings merge; anything else replaces. A shorthand under a mapping is spelt out first."""
    if isinstance(over, dict) and isinstance(base, str) and place:
        base = {{"algorithm": "name", "eval": "data"}.get(place[-1], "path"): base}
    if not (isinstance(over, dict) and isinstance(base, dict)):
        return over
    return base | {key: _merge(base.get(key), value, (*place, key)) for key, value in over.items()}


def _anchor(layer: Settings, folder: Path, root: Path) -> Settings:
    """Rewrites paths given from `folder`: files to be from `root`, model folders to be absolute."""

    def file(name: str) -> str:
        return os.path.relpath(folder / os.path.expanduser(name), root)

    def model(name: str) -> str:
        path = folder / os.path.expanduser(name)
        local = name.startswith((".", "/", "~")) or (bool(name) and os.path.isdir(path))
        return os.path.abspath(path) if local else name

    return _map_paths(layer, file, model)


def _map_paths(settings: Settings, file: Change, model: Change) -> Settings:
    """Applies a change to every path in the settings. What is malformed is left for the server."""

    def at(value: Any, /, **changes: Callable[[Any], Any]) -> Any:
        if not isinstance(value, dict):
            return value
        return value | {key: change(value[key]) for key, change in changes.items() if key in value}

    def each(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda named: (
            at(named, **dict.fromkeys(named, change)) if isinstance(named, dict) else named
        )

    def path(change: Change) -> Callable[[Any], Any]:
        return lambda value: (
            change(value) if isinstance(value, str) else at(value, path=path(change))
        )

    def sources(value: Any) -> Any:
        return list(map(path(file), value)) if isinstance(value, list) else path(file)(value)

    def code(value: Any) -> Any:
        module, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        return f"{file(module)}:{name}" if module.endswith(".py") else value

    def algorithm(value: Any) -> Any:
        return at(value, estimator=code, surrogate=code)

    mapped: Settings = at(
        settings,
        model=path(model),
        teachers=each(path(model)),
        data=sources,
        eval=lambda value: file(value) if isinstance(value, str) else at(value, data=sources),
        reward=code,
        algorithm=algorithm,
        agents=each(lambda agent: at(agent, reward=code, algorithm=algorithm)),
    )
    return mapped
