"""The models that the learner holds beside the policy: the reference and SDPO's self-teachers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from millrace.learner.lessons import Item, exact
from millrace.models.head import in_chunks
from millrace.models.loading import scale_adapter
from millrace.models.policy import Policy, States
from millrace.objectives import sdpo
from millrace.objectives.example import need
from millrace.objectives.settings import Algorithm


class Companions:
    """Loads only what the algorithms need, sharded like the policy.

    A frozen self-teacher is the reference. Under LoRA that is the policy with its adapter off.
    """

    def __init__(
        self, policy: Policy, master: dict[str, Tensor], algorithms: Sequence[Algorithm]
    ) -> None:
        self._policy, self._master = policy, master
        load = partial(Policy, policy.spec, policy.device, policy.ranks)
        taught = [algorithm for algorithm in algorithms if algorithm.teaches_itself]
        frozen = any(a.needs_reference for a in algorithms) or any(
            a.teacher == "frozen" for a in taught
        )
        self._frozen = load() if frozen and not policy.spec.lora else policy
        rates = sorted({algorithm.ema_rate for algorithm in taught if algorithm.teacher == "ema"})
        self._averaged = {rate: load() for rate in rates}
        self._averages = {rate: {n: t.clone() for n, t in master.items()} for rate in rates}

    @property
    def models(self) -> list[Policy]:
        """Each one once, the policy included."""
        return list(dict.fromkeys([self._policy, self._frozen, *self._averaged.values()]))

    @contextmanager
    def reference(self) -> Iterator[Policy]:
        if not self._policy.spec.lora:
            yield self._frozen
            return
        scale_adapter(self._policy.model, 0)
        try:
            yield self._policy
        finally:
            scale_adapter(self._policy.model, 1)

    def follow(self) -> None:
        """Moves the EMA teachers after an optimizer step."""
        for rate, average in self._averages.items():
            for name, tensor in average.items():
                sdpo.follow(tensor, self._master[name], rate)
        self.refresh()

    def refresh(self) -> None:
        for rate, average in self._averages.items():
            self._averaged[rate].assign(average)

    def state(self) -> dict[str, Tensor]:
        averages = self._averages.items()
        return {f"ema_{rate}/{name}": t for rate, each in averages for name, t in each.items()}

    @torch.no_grad()
    def teach(
        self, items: Sequence[Item], algorithm: Algorithm, temperature: float, budget: int | None
    ) -> None:
        """Runs the self-teacher over the items' contexts, and leaves the result on the items."""
        teacher, contexts = self._teacher(algorithm), [item.context for item in items]
        with self.reference() if algorithm.teacher == "frozen" else nullcontext():
            if algorithm.divergence == "sampled":
                scores = teacher.score(contexts, temperature, budget)
                for item, values in zip(items, scores, strict=True):
                    item.example.teacher = exact(values)
                return
            for pack, states in teacher.passes(contexts, budget):
                for index, rows in zip(pack, states.rows, strict=False):
                    items[index].teacher_states = states.hidden[teacher.tensor(rows)]

    def compare(
        self, states: States, items: Sequence[Item], algorithm: Algorithm, temperature: float
    ) -> Tensor:
        """For each chosen token [T, 3]: student's log-prob, teacher's, and their divergence."""
        policy, teacher = self._policy, self._teacher(algorithm)
        ours = states.hidden[torch.cat([policy.tensor(rows) for rows in states.rows])]
        theirs = torch.cat([need(item.teacher_states) for item in items])
        tokens = torch.cat([policy.tensor(tokens) for tokens in states.tokens])[:, None]

        def chunk(part: slice) -> Tensor:
            student = policy.head.log_softmax(ours[part], temperature)
            with torch.no_grad():
                target = teacher.head.log_softmax(theirs[part], temperature)
            chosen = [table.gather(1, tokens[part])[:, 0].double() for table in (student, target)]
            return torch.stack([*chosen, sdpo.divergence(student, target, algorithm).double()], 1)

        # Shorter than usual, since each holds several float32 tables.
        return in_chunks(chunk, len(tokens), max(1, policy.chunk // 4))

    def _teacher(self, algorithm: Algorithm) -> Policy:
        if algorithm.teacher == "ema":
            return self._averaged[algorithm.ema_rate]
        return self._frozen if algorithm.teacher == "frozen" else self._policy
