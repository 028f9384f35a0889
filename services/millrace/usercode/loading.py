"""Importing a user's function. Standard library only: reward processes must start quickly."""

import importlib
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from millrace.errors import Refusal, describe

_folders: list[str] = []  # the one whose modules user code imports as its neighbours


def load_function(reference: str, file: Path | None) -> Callable[..., Any]:
    """Resolves `FILE.py:NAME`, whose file is stored at `file`, or `package.module:NAME`."""
    source, _, name = reference.rpartition(":")
    try:
        module = importlib.import_module(source) if file is None else _import_file(source, file)
    except (Exception, SystemExit) as error:
        raise Refusal(f"{reference} does not import:\n{their_traceback(error)}") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise Refusal(f"{source} has no function named {name!r}")
    return function


def their_traceback(error: BaseException) -> str:
    """The error with the user's frames, and without ours or the import system's."""
    ours = (
        str(Path(__file__).parents[1]),
        "<frozen ",
        str(Path(traceback.__file__).parent / "asyncio"),
    )
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(ours) and frame.filename != importlib.__file__
    ]
    return "".join(traceback.format_list(frames[-10:])) + describe(error)


def _import_file(shown: str, file: Path) -> Any:
    _look_in(str(file.parent))
    # Registered under a name of its own, which dataclasses need and no real module has.
    name = f"_millrace_user_{file.stem}"
    module = sys.modules[name] = type(sys)(name)
    # It is also the package of its folder, so that relative imports work.
    module.__file__, module.__package__, module.__path__ = str(file), name, [str(file.parent)]
    exec(compile(file.read_bytes(), shown, "exec", dont_inherit=True), module.__dict__)
    return module


def _look_in(folder: str) -> None:
    """Forgets the last folder's modules, since this one may have others of the same names."""
    if _folders == [folder]:
        return
    for last in _folders:
        sys.path.remove(last)
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{last}/"):
                del sys.modules[name]
    _folders[:] = [folder]
    sys.path.insert(0, folder)
