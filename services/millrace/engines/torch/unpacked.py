"""Decoding for models that cannot be packed: each sample alone, on the model's own cache."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from millrace.engines.torch.branch import Branch
from millrace.models.policy import Policy
from millrace.vocabulary import Ids


class UnpackedCohort:
    """Has the methods of `Cohort`, but computes each turn of an episode from the start."""

    cache_tokens = 0

    def __init__(self, policy: Policy, branches: list[Branch], _: object) -> None:
        self.branches = branches
        self._policy = policy
        self._caches: dict[Branch, Any] = {}

    def prefill(self) -> Tensor:
        computed: dict[bytes, tuple[Tensor, Any]] = {}
        states = []
        for branch in self.branches:
            if (key := branch.sequence.tobytes()) not in computed:
                computed[key] = self._run(branch.sequence, None)
            states.append(computed[key][0])
            self._caches[branch] = copy.deepcopy(computed[key][1])
        return torch.stack(states)

    @staticmethod
    def decode(policy: Policy, cohorts: Sequence["UnpackedCohort"]) -> Tensor:
        return torch.stack([c._advance(branch) for c in cohorts for branch in c.branches])

    def retire(self) -> None:
        self.branches = [branch for branch in self.branches if not branch.completion]
        self._caches = {branch: self._caches[branch] for branch in self.branches}

    def _advance(self, branch: Branch) -> Tensor:
        cache = self._caches[branch]
        tokens = branch.sequence if cache is None else np.array(branch.tokens[-1:], np.int32)
        state, self._caches[branch] = self._run(tokens, cache)
        return state

    def _run(self, tokens: Ids, cache: Any) -> tuple[Tensor, Any]:
        ids = self._policy.tensor(tokens)[None]
        output = self._policy.model.base_model(input_ids=ids, cache=cache, use_cache=True)
        return output[0][0, -1].clone(), output.get("cache")
