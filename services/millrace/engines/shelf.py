"""The engines that a worker has loaded, kept from one job to the next."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from millrace.engines.protocol import Engine
from millrace.engines.torch.engine import TorchEngine
from millrace.errors import Refusal, describe
from millrace.models.device import limit_memory, release_memory, sharing_cores
from millrace.vocabulary import EngineSpec

log = logging.getLogger(__name__)


class Shelf:
    def __init__(self, device: torch.device, vllm_options: Mapping[str, Any] | None = None) -> None:
        self._device, self._vllm_options = device, vllm_options or {}
        self._loaded: list[tuple[object, Engine]] = []

    def hold(self, specs: Mapping[str, EngineSpec]) -> dict[str, Engine]:
        """One engine for each name. Every other is unloaded before a missing one is loaded."""
        stamps = {name: _stamp(spec) for name, spec in specs.items()}
        held = {name: self._take(stamp) for name, stamp in stamps.items()}
        if self._loaded:
            while self._loaded:
                self._loaded.pop()[1].close()
            release_memory()
        engines = {name: engine for name, engine in held.items() if engine}
        if shares := [spec.memory_share or 1 for spec in specs.values() if spec.kind == "torch"]:
            limit_memory(self._device, sum(shares))
        elif torch.cuda.is_initialized():  # an earlier job's limit must not bind vLLM
            limit_memory(self._device, 1)
        try:
            for name in (name for name in specs if name not in engines):
                engines[name] = self._load(specs[name])
        finally:
            self._loaded = [(stamps[name], engine) for name, engine in engines.items()]
        return engines

    def _take(self, stamp: object) -> Engine | None:
        stamps = [each for each, _ in self._loaded]
        return self._loaded.pop(stamps.index(stamp))[1] if stamp in stamps else None

    def _load(self, spec: EngineSpec) -> Engine:
        try:
            if not self._uses_vllm(spec):
                # OpenMP keeps a team for each thread that has used it, and once the teams outnumber
                # the cores they sleep between operations. This thread's team ends with it.
                with sharing_cores(), ThreadPoolExecutor(1) as thread:
                    return thread.submit(TorchEngine, spec, self._device).result()
            from millrace.engines.vllm.engine import VllmEngine

            return VllmEngine(spec, self._device, self._vllm_options)
        except Refusal:
            raise
        except Exception as error:
            log.exception("%s does not load", spec.model.path)
            raise Refusal(f"model {spec.model.name} does not run: {describe(error)}") from error

    def _uses_vllm(self, spec: EngineSpec) -> bool:
        if spec.kind == "torch" or (spec.kind == "auto" and self._device.type != "cuda"):
            return False
        if find_spec("vllm") is None:
            raise Refusal(
                "engine: this worker has no vLLM; install millrace[vllm], or set engine: torch"
            )
        return True


def _stamp(spec: EngineSpec) -> object:
    """Changes when a model's folder is rewritten. A hub model is pinned by its revision."""
    files = sorted(Path(spec.model.path).glob("*")) if spec.model.revision is None else []
    return spec, tuple((file.name, file.stat().st_mtime_ns) for file in files if file.exists())
