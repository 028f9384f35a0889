"""The engines that a worker has loaded, kept from one job to the next."""

import gc
from collections.abc import Mapping
from pathlib import Path

import torch

from millrace.engines.protocol import Engine
from millrace.engines.torch.engine import TorchEngine
from millrace.errors import Refusal, describe
from millrace.vocabulary import ModelSpec


class Shelf:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._loaded: list[tuple[object, Engine]] = []

    def hold(self, specs: Mapping[str, ModelSpec]) -> dict[str, Engine]:
        """One engine for each name. Every other is unloaded before a missing one is loaded."""
        stamps = {name: _stamp(spec) for name, spec in specs.items()}
        held = {name: self._take(stamp) for name, stamp in stamps.items()}
        if self._loaded:
            self._loaded = []
            gc.collect()
            torch.cuda.empty_cache()
        engines = {name: engine or self._load(specs[name]) for name, engine in held.items()}
        self._loaded = [(stamps[name], engine) for name, engine in engines.items()]
        return engines

    def _take(self, stamp: object) -> Engine | None:
        stamps = [each for each, _ in self._loaded]
        return self._loaded.pop(stamps.index(stamp))[1] if stamp in stamps else None

    def _load(self, spec: ModelSpec) -> Engine:
        try:
            return TorchEngine(spec, self._device)
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(f"model {spec.path} does not run: {describe(error)}") from error


def _stamp(spec: ModelSpec) -> object:
    """Changes when a model's folder is rewritten. A hub model is pinned by its revision."""
    files = sorted(Path(spec.path).glob("*")) if spec.revision is None else []
    return spec, tuple((file.name, file.stat().st_mtime_ns) for file in files if file.exists())
