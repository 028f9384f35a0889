"""A checkpoint's tensors: one safetensors file a rank, with that rank's rows of each."""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from millrace.errors import Failure
from millrace.models.ranks import Ranks


def write(
    folder: Path, tensors: Mapping[str, Tensor], ranks: Ranks
) -> tuple[Future[None], Future[None]]:
    """In a thread. The first future ends when the tensors may change, the second with the file."""
    path, read, done = _path(folder, ranks.index, ranks.size), Future[None](), Future[None]()

    def work() -> None:
        staged = path.with_suffix(".partial")
        try:
            try:
                save_file(dict(tensors), staged)
            finally:
                read.set_result(None)
            with staged.open("rb") as file:
                os.fsync(file.fileno())
            staged.replace(path)
            done.set_result(None)
        except (OSError, SafetensorError) as error:
            with suppress(OSError):
                staged.unlink(missing_ok=True)
                path.with_suffix(".failed").write_text(str(error))
            done.set_exception(OSError(str(error)))

    threading.Thread(target=work, name="checkpoint", daemon=True).start()
    return read, done


def written(folder: Path, size: int) -> bool:
    """Whether every rank has written its file. Raises OSError if one could not."""
    for failure in folder.glob("*.failed"):
        raise OSError(failure.read_text() or f"{failure.stem} could not be written")
    return len(list(folder.glob("rank-*.safetensors"))) == size


@torch.no_grad()
def read(folder: Path, targets: Mapping[str, Tensor], ranks: Ranks) -> None:
    """Fills in this rank's rows, whatever the number of ranks that wrote them."""
    try:
        size = max((int(path.stem.rpartition("-")[2]) for path in folder.glob("rank-*")), default=1)
        with ExitStack() as stack:
            paths = (_path(folder, index, size) for index in range(size))
            files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
            for name, target in targets.items():
                if target.ndim:
                    _read_rows([file.get_slice(name) for file in files], target, ranks, name)
                else:
                    target.copy_(files[0].get_tensor(name))
    except (OSError, ValueError, SafetensorError) as error:
        raise Failure(
            f"checkpoints/{folder.name} cannot be loaded: {error}. Delete it to go on from the "
            "one before."
        ) from None


def _read_rows(parts: list[Any], target: Tensor, ranks: Ranks, name: str) -> None:
    shapes = [part.get_shape() for part in parts]
    wanted, start = ranks.rows(sum(shape[0] for shape in shapes)), 0
    if (len(wanted), *shapes[0][1:]) != target.shape:
        raise ValueError(f"{name} has another shape than the model's")
    for part, (rows, *_) in zip(parts, shapes, strict=True):
        low, high = max(start, wanted.start), min(start + rows, wanted.stop)
        if low < high:
            target[low - wanted.start : high - wanted.start] = part[low - start : high - start]
        start += rows


def _path(folder: Path, index: int, size: int) -> Path:
    return folder / f"rank-{index}-of-{size}.safetensors"
