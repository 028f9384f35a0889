"""Which settings of a job name something on this machine, and what travels with each."""

import ast
import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from millrace_client.errors import Refused

MAX_FILES = 5000
# No pickle is among them.
MODEL_FILE = re.compile(r"[^/]+\.(json|txt|model|jinja|tiktoken|safetensors|py)")

Settings = dict[str, Any]
Change = Callable[[Any], Any]


def anchored(layer: Settings, folder: Path, root: Path) -> Settings:
    """Rewrites paths given from `folder`: files to be from `root`, model folders to be absolute."""

    def file(name: str) -> str:
        return os.path.relpath(folder / os.path.expanduser(name), root)

    def model(name: str) -> str:
        path = folder / os.path.expanduser(name)
        local = name.startswith((".", "/", "~")) or (bool(name) and os.path.isdir(path))
        return os.path.abspath(path) if local else name

    named = layer.get("requirements")
    if isinstance(named, str) and named.endswith(".txt"):
        layer = layer | {"requirements": _requirements(folder / named)}
    return _map_paths(layer, lambda name: [file(name)], file, model)


@dataclass
class Gatherer:
    """Collects the files that anchored settings name, by the names that the job will use."""

    root: Path
    send_models: bool
    files: dict[str, Path]

    def gather(self, settings: Settings) -> Settings:
        """The settings with their patterns expanded, and their models as the server knows them."""
        return _map_paths(settings, self._matching, self._code, self._model)

    def _matching(self, pattern: str) -> list[str]:
        names = [pattern]
        if not self._path(pattern).is_file() and re.search(r"[*?[]", pattern):
            found = glob.iglob(pattern, root_dir=self.root, recursive=True)
            names = sorted(name for name in found if self._path(name).is_file()) or names
        return [self._add(name) for name in names]

    def _code(self, name: str) -> str:
        """A file, and each module beside it that it imports, however indirectly."""
        waiting, folder = [self._add(name)], os.path.dirname(name)
        while waiting:
            for module in _imports(self._path(waiting.pop())):
                stem = glob.escape(os.path.join(folder, module))
                for pattern in (f"{stem}.py", f"{stem}/**/*.py"):
                    found = glob.iglob(pattern, root_dir=self.root, recursive=True)
                    waiting += [self._add(each) for each in found if each not in self.files]
        return name

    def _model(self, name: str) -> str:
        if not (self.send_models and os.path.isabs(name) and os.path.isdir(name)):
            return name.removeprefix("server:")
        sent = os.path.relpath(name, self.root)
        sent = sent if sent.startswith("../") else f"./{sent}"
        for path in sorted(Path(name).iterdir()):
            if MODEL_FILE.fullmatch(path.name) and path.is_file():
                self._add(f"{sent}/{path.name}")
        if f"{sent}/config.json" not in self.files:
            raise Refused(f"model {name} is not a folder with a config.json")
        return sent

    def _add(self, name: str) -> str:
        if not (path := self._path(name)).is_file():
            raise Refused(f"the job names {name}, but there is no file {path}")
        if len(self.files) == MAX_FILES:
            raise Refused(f"the job would send over {MAX_FILES} files, such as {name}")
        self.files[name] = path
        return name

    def _path(self, name: str) -> Path:
        return Path(os.path.normpath(self.root / name))


def _imports(path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError, ValueError, RecursionError:
        return  # whoever runs it will say so, with the line
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.partition(".")[0] for name in names)


def _requirements(path: Path) -> list[str]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise Refused(f"requirements: cannot read {path}: {error}") from None
    return [text for line in lines if (text := re.sub(r"(^|\s)#.*", "", line).strip())]


def _map_paths(
    settings: Settings, files: Callable[[str], list[str]], module: Change, model: Change
) -> Settings:
    """Applies a change to every path in the settings. What is malformed is left for the server."""

    def at(value: Any, /, **changes: Change) -> Any:
        if not isinstance(value, dict):
            return value
        return value | {key: change(value[key]) for key, change in changes.items() if key in value}

    def named(change: Change) -> Change:
        return lambda v: at(v, **dict.fromkeys(v, change)) if isinstance(v, dict) else v

    def listed(change: Change) -> Change:
        return lambda value: list(map(change, value)) if isinstance(value, list) else change(value)

    def paths(value: Any) -> Any:
        given = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in given):
            return value
        found = list(dict.fromkeys(name for each in given for name in files(each)))
        return found[0] if isinstance(value, str) and len(found) == 1 else found

    def source(value: Any) -> Any:
        if not isinstance(value, str):
            return at(value, path=paths)
        return found if isinstance(found := paths(value), str) else {"path": found}

    def evaluation(value: Any) -> Any:
        spelt = {"data": value} if isinstance(value, str) else value
        return at(spelt, data=listed(source), sets=named(evaluation))

    def pretrained(value: Any) -> Any:
        return model(value) if isinstance(value, str) else at(value, path=pretrained)

    def code(value: Any) -> Any:
        file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        return f"{module(file)}:{name}" if file.endswith(".py") else at(value, use=code)

    def agent(value: Any) -> Any:
        value = at(value, tools=listed(code), environment=code, program=code)
        return at(
            value, reward=listed(code), algorithm=lambda v: at(v, estimator=code, surrogate=code)
        )

    mapped: Settings = at(
        agent(settings),
        model=pretrained,
        teachers=named(pretrained),
        data=listed(source),
        eval=evaluation,
        include=lambda value: paths([value] if isinstance(value, str) else value),
        agents=named(agent),
    )
    return mapped
