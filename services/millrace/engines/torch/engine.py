"""Continuous batching: between any two tokens, weights may change and requests may join."""

import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch

from millrace.engines.protocol import Borrow, Completion, Request, Turn, Version
from millrace.engines.torch.branch import Order
from millrace.engines.torch.cohort import Cohort, cache_tokens
from millrace.engines.torch.linear import prepack
from millrace.engines.torch.sampling import draw
from millrace.engines.torch.unpacked import UnpackedCohort
from millrace.models.policy import Policy
from millrace.vocabulary import Floats, ModelSpec, Trace

log = logging.getLogger(__name__)


class TorchEngine:
    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._policy = Policy(spec, device)
        prepack(self._policy.model)
        self._kind: Any = Cohort if self._policy.packs else UnpackedCohort
        self._changed = threading.Condition()
        self._serving = False
        self._cache_tokens = 0
        self._version = -1
        self._offer: Borrow | None = None
        self._waiting: deque[Order] = deque()
        self._running: list[Order] = []
        self._cohorts: list[Cohort | UnpackedCohort] = []

    @contextmanager
    def serving(self, turn: Turn, cache_bytes: int) -> Iterator[None]:
        self._cache_tokens = cache_bytes // max(self._policy.cache_bytes_per_token, 1)
        self._serving, self._version = True, -1
        thread = threading.Thread(target=self._serve, args=(turn,), name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._serving = False
                self._changed.notify()
            thread.join()
            self._offer = None
            for order in self._drop_all():
                order.future.cancel()

    def apply(self, borrow: Borrow) -> None:
        with self._changed:
            self._offer = borrow
            self._changed.notify()

    def generate(self, requests: Sequence[Request]) -> list[Future[list[Completion]]]:
        orders = [Order(request) for request in requests]
        with self._changed:
            self._waiting.extend(orders)
            self._changed.notify()
        return [order.future for order in orders]

    def score(
        self, samples: Sequence[Sequence[Trace]], temperature: float, budget: int | None
    ) -> list[Floats]:
        return self._policy.score(samples, temperature, budget)

    def _serve(self, turn: Turn) -> None:
        while self._serving:
            with self._changed:
                self._changed.wait_for(lambda: not self._serving or self._has_work())
            try:
                if self._serving:
                    with turn(), torch.no_grad():
                        while self._serving and self._has_work():
                            self._step()
            except Exception as error:
                log.exception("generation failed")
                for order in self._drop_all():
                    order.future.set_exception(error)

    def _has_work(self) -> bool:
        if self._running:
            return True
        return bool(self._waiting) and (self._offer is not None or self._admissible())

    def _admissible(self) -> bool:
        return bool(self._waiting) and self._waiting[0].request.oldest_version <= self._version

    def _step(self) -> None:
        """Gives every live sample one more token."""
        # Keys and values from older weights are recomputed, so each token is of one version.
        warm, cold = ([], self._cohorts) if self._update() else (self._cohorts, [])
        cold = cold + self._admit()
        self._cohorts = warm + cold
        if not self._cohorts:
            return
        states = [self._kind.decode(self._policy, warm)] if warm else []
        states += [cohort.prefill() for cohort in cold]
        branches = [branch for cohort in self._cohorts for branch in cohort.branches]
        tokens, logprobs = draw(
            self._policy.head(torch.cat(states)),
            [branch.request.temperature for branch in branches],
            [branch.random.random() for branch in branches],
        )
        for branch, token, logprob in zip(
            branches, tokens.tolist(), logprobs.tolist(), strict=True
        ):
            branch.append(token, logprob, self._version)
        for cohort in self._cohorts:
            cohort.retire()
        self._cohorts = [cohort for cohort in self._cohorts if cohort.branches]
        self._running = [order for order in self._running if not order.deliver()]

    def _update(self) -> bool:
        with self._changed:
            borrow, self._offer = self._offer, None
        if borrow is None:
            return False
        with borrow() as version:
            if version is None or version.number <= self._version:
                return False
            try:
                self._load(version)
            except Exception:
                # Left on offer, so that later requests fail as well and do not wait for ever.
                self._offer = borrow
                raise
        return True

    def _load(self, version: Version) -> None:
        self._version = -1
        ours = {name: parameter.shape for name, parameter in self._policy.parameters.items()}
        theirs = {name: tensor.shape for name, tensor in version.tensors.items()}
        if odd := sorted({name for name, _ in ours.items() ^ theirs.items()}):
            raise ValueError(f"version {version.number} does not fit the model at {odd[:5]}")
        for name, tensor in version.tensors.items():
            self._policy.assign(name, tensor)
        prepack(self._policy.model)
        self._version = version.number

    def _admit(self) -> list[Cohort | UnpackedCohort]:
        room = self._cache_tokens - sum(cohort.cache_tokens for cohort in self._cohorts)
        admitted: list[Order] = []
        with self._changed:
            while self._admissible():
                needed = cache_tokens([order.request for order in (*admitted, self._waiting[0])])
                if needed > room and (admitted or self._cohorts):
                    break
                admitted.append(self._waiting.popleft())
        self._running += admitted
        branches = [branch for order in admitted for branch in order.branches]
        return [self._kind(self._policy, branches)] if branches else []

    def _drop_all(self) -> list[Order]:
        with self._changed:
            orders = [*self._running, *self._waiting]
            self._running, self._cohorts = [], []
            self._waiting.clear()
        return orders
