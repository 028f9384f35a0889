"""vLLM's asynchronous engine, driven from an event loop in a thread of its own."""

import asyncio
import os
import threading
import uuid
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from vllm.config import WeightTransferConfig
from vllm.distributed.weight_transfer.base import (
    WeightTransferInitRequest,
    WeightTransferUpdateRequest,
)
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM

from millrace.engines.protocol import Version, require_same_tensors
from millrace.engines.queueing import Order, QueueingEngine
from millrace.engines.vllm import requests, worker
from millrace.engines.vllm.adapters import RANKS, Adapters
from millrace.errors import EngineLost, Refusal
from millrace.models.device import compute_dtype
from millrace.models.loading import tensor_shapes
from millrace.vocabulary import EngineSpec, Floats, Trace


class VllmEngine(QueueingEngine):
    """`options` are further arguments for vLLM, which win over ours."""

    def __init__(self, spec: EngineSpec, device: torch.device, options: Mapping[str, Any]) -> None:
        super().__init__()
        if device.index:
            raise Refusal("vLLM takes the first GPUs; choose them with CUDA_VISIBLE_DEVICES")
        self._shapes = tensor_shapes(spec.model)
        self._adapters = spec.model.lora and Adapters(spec.model.lora)
        self._flights: dict[Order, tuple[Future[Any], Any]] = {}
        self._salt, self._temperature, self._asleep = uuid.uuid4().hex, 1.0, False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_run, args=(self._loop,), name="vllm", daemon=True).start()
        try:
            self._llm = self._await(_start(spec, device, options))
        except BaseException:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise

    def score(
        self, samples: Sequence[Sequence[Trace]], temperature: float, budget: int | None
    ) -> list[Floats]:
        """vLLM cuts its own packs. Not for an engine that is generating."""

        async def one(traces: Sequence[Trace]) -> Floats:
            parts = (requests.score(self._llm, trace, self._salt) for trace in traces)
            return np.concatenate(await asyncio.gather(*parts))

        async def every() -> list[Floats]:
            await self._temper(temperature)
            return await asyncio.gather(*map(one, samples))

        return self._await(every())

    def sleep(self) -> None:
        if not self._asleep:
            self._await(self._llm.sleep(level=1))
            self._asleep = True

    def wake(self) -> None:
        if self._asleep:
            self._await(self._llm.wake_up())
            self._asleep = False

    def close(self) -> None:
        self._llm.shutdown()
        self._loop.call_soon_threadsafe(self._loop.stop)
        if self._adapters:
            self._adapters.close()

    def _step(self, updated: bool) -> None:
        with self._changed:
            while self._admissible():
                self._running.append(order := self._waiting.popleft())
                adapter = self._adapters.newest if self._adapters else None
                flight = self._submit(self._sample(order, self._salt, adapter, self._version))
                self._flights[order] = flight, adapter
                flight.add_done_callback(self._notify)
            self._changed.wait_for(self._has_news)
        for order, (flight, _) in list(self._flights.items()):
            if flight.done():
                del self._flights[order]
                if error := flight.exception():
                    self._require_alive()
                    order.future.set_exception(error)
                else:
                    order.future.set_result(flight.result())

    def _has_news(self) -> bool:
        done = not self._flights or any(flight.done() for flight, _ in self._flights.values())
        return done or not self._serving or self._offer is not None or self._admissible()

    def _notify(self, _: object) -> None:
        with self._changed:
            self._changed.notify()

    def _load(self, version: Version) -> None:
        require_same_tensors(version, self._shapes)
        if self._adapters:
            # Samples in flight keep the adapter that they began with.
            self._adapters.add(version)
            for stale in self._adapters.prune([adapter for _, adapter in self._flights.values()]):
                self._await(self._llm.remove_lora(stale))
        else:
            self._await(self._reload(version))
            self._salt = uuid.uuid4().hex

    def _abandon(self) -> None:
        for flight, _ in self._flights.values():
            flight.cancel()
        self._flights = {}

    async def _sample(self, order: Order, salt: str, adapter: Any, version: int) -> Any:
        await self._temper(1.0)
        request = order.request
        each = (
            requests.sample(self._llm, request, s, salt, adapter, version) for s in request.seeds
        )
        return await asyncio.gather(*each)

    async def _reload(self, version: Version) -> None:
        """After a failure vLLM stays paused, since its weights may be torn."""
        llm, copy = self._llm, version.copy
        update = {
            "path": copy.path,
            "layout": [[s.name, s.dtype, list(s.shape)] for s in copy.layout],
        }
        # Running samples are kept, and their keys and values are recomputed with the new weights.
        await llm.pause_generation(mode="keep", clear_cache=True)
        await llm.start_weight_update()
        await llm.update_weights(WeightTransferUpdateRequest(update_info=update))
        await llm.finish_weight_update(str(version.number))
        await llm.resume_generation()

    async def _temper(self, temperature: float) -> None:
        if temperature != self._temperature:
            await self._llm.collective_rpc("millrace_temper", args=(temperature,))
            self._temperature = temperature

    def _require_alive(self) -> None:
        if self._llm.errored:
            raise EngineLost("vLLM's engine process has died")

    def _submit[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _await[T](self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return self._submit(work).result()
        except Exception:
            if hasattr(self, "_llm"):
                self._require_alive()
            raise


def _run(loop: asyncio.AbstractEventLoop) -> None:
    """Until the loop is stopped; the runner then ends the tasks that vLLM left on it."""
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()


async def _start(spec: EngineSpec, device: torch.device, options: Mapping[str, Any]) -> Any:
    # A forked child would inherit gRPC's threads.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # Scoring a sequence that fills the context needs room for one token that is never used.
    os.environ.setdefault("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    model = spec.model
    arguments: dict[str, Any] = {
        "model": model.path,
        "revision": model.revision,
        "trust_remote_code": model.trust_remote_code,
        "dtype": str(compute_dtype(model, device)).removeprefix("torch."),
        "tensor_parallel_size": spec.tensor_parallel,
        "max_model_len": spec.max_length and spec.max_length + 1,
        "max_num_seqs": spec.max_samples,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        # The default would report log-probs from before the temperature.
        "logprobs_mode": "processed_logprobs",
        "enable_prefix_caching": True,
        "enable_sleep_mode": device.type == "cuda",
        "disable_log_stats": True,
        "worker_extension_cls": f"{worker.__name__}.Extension",
        "weight_transfer_config": WeightTransferConfig(backend=worker.BACKEND),
    }
    if spec.memory_share is not None:
        arguments["gpu_memory_utilization"] = spec.memory_share
    if model.lora:
        rank = next(size for size in RANKS if size >= model.lora.rank)
        arguments |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": 4}
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments | dict(options)))
    await llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info={}))
    if arguments["dtype"] != model.weights_dtype:
        await llm.collective_rpc("millrace_round", args=(model.weights_dtype,))
    return llm
