"""How a process is set up before it imports a service or a large library."""

import gc
import importlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import get_args

from pydantic import ValidationError

from millrace import logs
from millrace.errors import EngineLost, Refusal
from millrace.heap import keep_freed_memory
from millrace.settings import SECRET_PREFIX, Settings
from millrace.vocabulary import Role


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        faults = (
            f"MILLRACE_{str(each['loc'][0]).upper()}: {each['msg']}" for each in error.errors()
        )
        raise Refusal("\n".join(faults)) from None


def own_secrets(names: Sequence[str]) -> dict[str, str]:
    """On one's own machine, a job's secret may also be a variable of just its name."""
    found = {
        name: os.environ.get(SECRET_PREFIX + name) or os.environ.get(name, "") for name in names
    }
    for name in (name for name in names if not found[name]):
        raise Refusal(f"secrets: set the variable {name}")
    return found


def quieten_libraries(with_torch: bool) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not with_torch:
        # `transformers` imports torch whenever it is installed, even to load a tokenizer.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def serve_forever(service: str) -> None:
    settings = read_settings()
    if service in get_args(Role):
        keep_freed_memory(settings.device)
    logs.configure(service, settings.log_format == "json")
    # The first process of a container would otherwise ignore it while it starts.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    threading.excepthook = _crash
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    quieten_libraries(with_torch=service != "api")
    try:
        # What is imported stays, and searching it for garbage is a quarter of the import.
        gc.disable()
        module = importlib.import_module(f"millrace.{service}.service")
        gc.freeze()
        gc.enable()
        module.serve(settings)
    except Refusal:
        raise
    except Exception, EngineLost:
        logging.getLogger(__name__).critical("the service failed", exc_info=True)
        os._exit(1)  # a library's threads may otherwise keep it alive


def _crash(failure: threading.ExceptHookArgs) -> None:
    """A service that has lost a thread would stall in silence; its launcher restarts it."""
    logging.getLogger(__name__).critical("a thread died", exc_info=failure.exc_value)
    os._exit(1)
