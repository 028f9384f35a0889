"""Importing a user's function. Standard library only: reward processes must start quickly."""

import importlib
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from millrace.errors import Refusal, describe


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
        str(Path(__file__).parent),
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
    # Registered under a name of its own, which dataclasses need and no real module has.
    name = f"_millrace_user_{file.name}"
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), shown, "exec", dont_inherit=True), module.__dict__)
    return module
