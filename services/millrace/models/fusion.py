"""Functions that `torch.compile` turns into a few kernels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on its first call, for tensor arguments of any number of rows."""
    compiled = torch.compile(function)

    def run(*arguments: Any, **options: Any) -> Any:
        # Past the limit it would run unfused, and each model and mode of a long-lived worker
        # counts. Each thread has a limit of its own.
        torch._dynamo.config.recompile_limit = 256
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled(*arguments, **options)

    return run
