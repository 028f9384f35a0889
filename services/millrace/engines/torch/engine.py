"""Continuous batching: between any two tokens, weights may change and requests may join."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from millrace.engines.protocol import Version, require_same_tensors
from millrace.engines.queueing import Order, QueueingEngine
from millrace.engines.torch.branch import Branch, twins
from millrace.engines.torch.cohort import Cohort, cache_tokens
from millrace.engines.torch.history import Histories
from millrace.engines.torch.linear import PackedLinears
from millrace.engines.torch.sampling import draw
from millrace.engines.torch.unpacked import UnpackedCohort
from millrace.errors import Refusal
from millrace.models.policy import Policy
from millrace.vocabulary import EngineSpec, Floats, Trace

_PATIENCE_STEPS = 16


class TorchEngine(QueueingEngine):
    def __init__(self, spec: EngineSpec, device: torch.device) -> None:
        super().__init__()
        if spec.tensor_parallel > 1:
            raise Refusal("tensor_parallel: only the vllm engine has it")
        self._policy = Policy(spec.model, device)
        self._weights = PackedLinears(self._policy)
        self._kind: Any = Cohort if self._policy.packs else UnpackedCohort
        self._cache_tokens = spec.cache_bytes // max(self._policy.cache_bytes_per_token, 1)
        self._max_samples, self._since_admission = spec.max_samples, 0
        self._histories = Histories(self._cache_tokens // 2)
        self._cohorts: list[Cohort | UnpackedCohort] = []
        self._branches: dict[Order, list[Branch]] = {}

    def score(
        self, samples: Sequence[Sequence[Trace]], temperature: float, budget: int | None
    ) -> list[Floats]:
        return self._policy.score(samples, temperature, budget)

    def sleep(self) -> None:
        self._histories.clear()
        self._policy.sleep()

    def wake(self) -> None:
        self._policy.wake()

    def close(self) -> None:
        del self._policy, self._weights

    @torch.inference_mode()
    def _step(self, updated: bool) -> None:
        """Gives every live sample one more token."""
        # Keys and values from older weights are recomputed, so each token is of one version.
        warm, cold = ([], self._cohorts) if updated else (self._cohorts, [])
        cold = cold + self._admit()
        self._cohorts = warm + cold
        if not self._cohorts:
            return
        states = [self._kind.decode(self._policy, warm)] if warm else []
        states += [cohort.prefill() for cohort in cold]
        branches = [branch for cohort in self._cohorts for branch in cohort.branches]
        firsts, kinds = twins(branches)
        tokens, logprobs = draw(
            self._policy.head(torch.cat(states)[self._policy.tensor(firsts)]),
            [branches[first].request.temperature for first in firsts],
            self._policy.tensor(kinds),
            [branch.random.random() for branch in branches],
        )
        drawn = zip(branches, tokens.tolist(), logprobs.tolist(), kinds.tolist(), strict=True)
        for branch, token, logprob, kind in drawn:
            branch.append(token, logprob, self._version, kind)
        for cohort in self._cohorts:
            cohort.retire()
        self._cohorts = [cohort for cohort in self._cohorts if cohort.branches]
        for order in [o for o, own in self._branches.items() if all(b.completion for b in own)]:
            order.future.set_result(
                [b.completion for b in self._branches.pop(order) if b.completion]
            )

    def _load(self, version: Version) -> None:
        require_same_tensors(version, {n: p.shape for n, p in self._policy.parameters.items()})
        self._histories.clear()
        self._weights.assign(version.copy.tensors)

    def _abandon(self) -> None:
        self._cohorts, self._branches = [], {}

    def _admit(self) -> list[Cohort | UnpackedCohort]:
        room = self._cache_tokens - sum(cohort.cache_tokens for cohort in self._cohorts)
        room -= self._histories.size
        live = sum(len(cohort.branches) for cohort in self._cohorts)
        seats, self._since_admission = self._max_samples - live, self._since_admission + 1
        admitted: list[Order] = []
        with self._changed:
            while self._admissible():
                requests = [order.request for order in (*admitted, self._waiting[0])]
                crowded = sum(len(request.seeds) for request in requests) > seats
                if (crowded or cache_tokens(requests) > room) and (admitted or self._cohorts):
                    break
                admitted.append(self._waiting.popleft())
            # Each cohort costs a pass through attention, so a few samples wait for company.
            few = 2 * sum(len(order.request.seeds) for order in admitted) < live
            if few and self._since_admission < _PATIENCE_STEPS * (len(self._cohorts) - 1) ** 2:
                self._waiting.extendleft(reversed(admitted))
                return []
        self._running += admitted
        self._since_admission *= not admitted
        for order in admitted:
            seeds = order.request.seeds
            self._branches[order] = [Branch(order.request, np.random.default_rng(s)) for s in seeds]
        branches = [branch for order in admitted for branch in self._branches[order]]
        return [self._kind(self._policy, branches, self._histories)] if branches else []
