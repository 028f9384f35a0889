"""How a process is set up before it imports a service or a large library."""

import importlib
import logging
import os
import sys
import threading

from pydantic import ValidationError

from millrace.errors import Refusal
from millrace.monitor import LOG_FORMAT
from millrace.settings import Settings


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        faults = (
            f"MILLRACE_{str(each['loc'][0]).upper()}: {each['msg']}" for each in error.errors()
        )
        raise Refusal("\n".join(faults)) from None


def quieten_libraries(with_torch: bool) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not with_torch:
        # `transformers` imports torch whenever it is installed, even to load a tokenizer.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def serve_forever(service: str) -> None:
    settings = read_settings()
    logging.basicConfig(level=logging.WARNING, format=LOG_FORMAT)
    logging.getLogger("millrace").setLevel(logging.INFO)
    threading.excepthook = _crash
    # Huge pages for torch's large CPU tensors, which otherwise spend long in page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    quieten_libraries(with_torch=service != "api")
    importlib.import_module(f"millrace.{service}.service").serve(settings)


def _crash(failure: threading.ExceptHookArgs) -> None:
    """A service that has lost a thread would stall in silence; its launcher restarts it."""
    logging.getLogger(__name__).critical("a thread died", exc_info=failure.exc_value)
    os._exit(1)
