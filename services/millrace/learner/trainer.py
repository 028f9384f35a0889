"""Turns closed batches into weight updates. Needs only torch and transformers."""

import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from millrace.errors import Failure
from millrace.learner import shards
from millrace.learner.companions import Companions
from millrace.learner.lessons import Item, Lesson, by_algorithm, exact, items_of
from millrace.learner.optimizer import AdamSettings, Optimizer
from millrace.models.device import is_out_of_memory, limit_memory
from millrace.models.policy import Policy, States
from millrace.models.ranks import ALONE, Ranks
from millrace.models.tree import split_evenly
from millrace.objectives.advantages import ESTIMATORS, advantages
from millrace.objectives.custom import as_estimator, as_surrogate
from millrace.objectives.loss import Totals, example_loss, is_dead
from millrace.objectives.settings import Algorithm
from millrace.objectives.surrogates import SURROGATES
from millrace.objectives.tally import Tally
from millrace.usercode.loading import load_function
from millrace.vocabulary import ModelSpec

log = logging.getLogger(__name__)

_SMALLEST_PACK = 32


@dataclass(frozen=True)
class TrainerSettings:
    model: ModelSpec
    algorithms: Sequence[Algorithm]
    temperature: float = 1.0
    minibatches: int = 1
    pack_tokens: int | None = None
    adam: AdamSettings = field(default_factory=AdamSettings)
    files: Mapping[str, Path] = field(default_factory=dict)  # the job's code, by name
    freeze_router: bool = False
    activation_bytes: float = 2**31  # a pack that would keep more has its layers recomputed
    compile: bool = False
    memory_share: float | None = None  # of each rank's GPU


class OutOfMemory(Exception):
    """Several ranks ran out of memory, and should start again with smaller packs."""

    def __init__(self, pack_tokens: int) -> None:
        super().__init__(f"out of memory; packs now have {pack_tokens} tokens")
        self.pack_tokens = pack_tokens


class Trainer:
    """Every rank is given the whole batch, and computes its share of each pass."""

    def __init__(
        self, settings: TrainerSettings, device: torch.device, ranks: Ranks = ALONE
    ) -> None:
        self._settings, self._ranks, self._pack_tokens = settings, ranks, settings.pack_tokens
        self._estimators, self._surrogates = dict(ESTIMATORS), dict(SURROGATES)
        for algorithm in settings.algorithms:
            if ":" in (name := algorithm.estimator):
                self._estimators[name] = as_estimator(name, self._import(name))
            if ":" in (name := algorithm.surrogate):
                self._surrogates[name] = as_surrogate(name, self._import(name))
        limit_memory(device, settings.memory_share or 1)
        self.policy = Policy(settings.model, device, ranks, settings.compile)
        self.policy.activation_bytes = settings.activation_bytes
        self.optimizer = Optimizer(self.policy, settings.adam, settings.freeze_router)
        self.companions = Companions(self.policy, self.optimizer.master, settings.algorithms)
        self._readers: list[Future[None]] = []

    def train(self, batch: Sequence[Lesson], learning_rate: float) -> Tally:
        """One optimizer step for each minibatch of whole groups."""
        items = {lesson: items_of(lesson) for lesson in batch}
        parts = np.array_split(range(len(batch)), min(self._settings.minibatches, len(batch)))
        minibatches = [[item for index in part for item in items[batch[index]]] for part in parts]
        live = self._within_memory(partial(self._prepare, minibatches))
        tally = Tally()
        for minibatch in minibatches:
            passes = partial(
                self._backward, minibatch, [item for item in minibatch if item in live]
            )
            shares = self._ranks.gather(self._within_memory(passes))
            for _, share in shares:
                tally.merge(share)
            wait(self._readers)
            norm = self.optimizer.step(learning_rate)
            tally.add("skipped_updates", not math.isfinite(norm))
            if math.isfinite(norm):
                self.companions.follow()
                tally.add("loss", sum(loss for loss, _ in shares))
                tally.add("grad_norm", norm)
        return tally

    def gather(self) -> dict[str, Tensor]:
        """On rank 0, a host copy of the current version, which later steps leave alone."""
        return self.policy.version()

    def seed(self, job_seed: int, step: int) -> None:
        """Our own code draws nothing, but a user's advantage or surrogate may."""
        seed = int(np.random.SeedSequence([job_seed, step]).generate_state(1)[0])
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)

    def save(self, folder: Path) -> Future[None]:
        """Training may go on at once. A CPU's next update waits until its tensors were read."""
        state = {name: tensor.detach().cpu() for name, tensor in self._state().items()}
        read, written = shards.write(folder, state, self._ranks)
        self._readers = [read] if self.policy.device.type == "cpu" else []
        return written

    def load(self, folder: Path) -> None:
        shards.read(folder, self._state(), self._ranks)
        self.optimizer.refresh()
        self.companions.refresh()

    def sleep(self) -> None:
        """Frees the device's memory."""
        for tensor in (*self.optimizer.tensors(), *self.companions.state().values()):
            tensor.data = tensor.data.cpu()
        for model in self.companions.models:
            model.sleep()

    def wake(self) -> None:
        for model in self.companions.models:
            model.wake()
        for tensor in (*self.optimizer.tensors(), *self.companions.state().values()):
            tensor.data = tensor.data.to(self.policy.device)

    def _within_memory[T](self, work: Callable[[], T]) -> T:
        """When memory runs out, does the work again in packs of half the size."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            self._pack_tokens = (self._pack_tokens or self.policy.usual_budget) // 2
            if self._pack_tokens < _SMALLEST_PACK:
                raise Failure(
                    "the learner runs out of memory on single samples. Set model.lora, add "
                    "learner ranks, or lower sampling.max_tokens."
                )
            if self._ranks.size > 1:
                raise OutOfMemory(self._pack_tokens)
            log.warning("%s", OutOfMemory(self._pack_tokens))
            self.policy.activation_bytes /= 2
            self.optimizer.clear()

    def _mine(self, items: list[Item]) -> list[int]:
        """This rank's share of the items, by index."""
        sequences = [[trace.tokens for trace in item.traces] for item in items]
        return sorted(split_evenly(sequences, self._ranks.size)[self._ranks.index])

    def _prepare(self, minibatches: list[list[Item]]) -> set[Item]:
        """Fills in what is fixed for the whole batch, and returns the items that need a pass."""
        items = [item for minibatch in minibatches for item in minibatch]
        filled = [item for item in items if len(item.example)]
        if anchored := [item for item in filled if item.algorithm.needs_reference]:
            with self.companions.reference() as reference:
                self._score(reference, anchored, "reference")
        proximal = [item for item in filled if item.algorithm.anchor == "proximal"]
        self._score(self.policy, [item for item in proximal if item.algorithm.kl_coef], "proximal")
        for algorithm, members in by_algorithm(items).items():
            if algorithm.needs_reward and algorithm.policy_weight:
                examples = [item.example for item in members]
                found = advantages(examples, algorithm, self._estimators)
                for example, values in zip(examples, found, strict=True):
                    example.advantages = values
        live = {item for item in filled if not is_dead(item.example, item.algorithm)}
        # One sample always runs, so that the gap to the sampler is always watched.
        live = live or set(filled[:1])
        # The first minibatch still has the proximal weights, so its own pass serves.
        later = live - set(minibatches[0])
        late = [item for item in proximal if item in later and item.example.proximal is None]
        self._score(self.policy, late, "proximal")
        return live

    def _backward(self, minibatch: list[Item], live: list[Item]) -> tuple[float, Tally]:
        """Accumulates the gradient, a pack at a time. Returns this rank's loss and metrics."""
        temperature, mine = self._settings.temperature, [live[index] for index in self._mine(live)]
        totals = {
            algorithm: Totals.of([item.example for item in members])
            for algorithm, members in by_algorithm(minibatch).items()
        }
        groups = Counter(lesson.algorithm for lesson in {item.lesson for item in minibatch})
        for algorithm in by_algorithm([item for item in live if item.context]):
            taught = [item for item in mine if item.context and item.algorithm == algorithm]
            self.companions.teach(taught, algorithm, temperature, self._pack_tokens)
        total, tally = 0.0, Tally()
        for indices, states in self.policy.passes(
            [item.traces for item in mine], self._pack_tokens
        ):
            if not (pack := [mine[index] for index in indices]):
                # Filler keeps this rank in step with the others, and adds no gradient.
                self.optimizer.backward(0 * self.policy.logprobs(states, temperature).sum())
                continue
            tally.add("packed_tokens", len(states.hidden))
            losses = []
            for item, logprobs, divergence in self._read(states, pack):
                example, algorithm = item.example, item.algorithm
                if algorithm.anchor == "proximal" and example.proximal is None:
                    example.proximal = logprobs.detach()
                loss, metrics = example_loss(
                    example, logprobs, algorithm, totals[algorithm], divergence, self._surrogates
                )
                losses.append(loss * groups[algorithm] / groups.total())
                for name, values in metrics.items():
                    tally.add(name, values.detach().numpy(), item.lesson.scopes)
            loss = torch.stack(losses).sum()
            self.optimizer.backward(loss)
            total += loss.item()
        return total, tally

    def _read(self, states: States, pack: list[Item]) -> list[tuple[Item, Tensor, Tensor | None]]:
        """Each item's current log-probs [T], and its divergence [T] from the self-teacher."""
        temperature = self._settings.temperature
        kinds: dict[Algorithm | None, list[int]] = {}
        for index, item in enumerate(pack):
            kinds.setdefault(None if item.teacher_states is None else item.algorithm, []).append(
                index
            )
        found: list[tuple[Item, Tensor, Tensor | None]] = []
        for compared, indices in kinds.items():
            part, items = states.select(indices), [pack[index] for index in indices]
            if compared is None:
                values = part.split(self.policy.logprobs(part, temperature).cpu().double())
                found += [(item, each, None) for item, each in zip(items, values, strict=True)]
                continue
            values = part.split(self.companions.compare(part, items, compared, temperature).cpu())
            for item, columns in zip(items, values, strict=True):
                item.example.teacher = columns[:, 1].detach()
                found.append((item, columns[:, 0], columns[:, 2]))
        return found

    def _score(self, model: Policy, items: list[Item], attribute: str) -> None:
        """Sets an attribute of each item's example, on every rank."""
        mine = self._mine(items)
        traces = [items[index].traces for index in mine]
        scores = model.score(traces, self._settings.temperature, self._pack_tokens)
        for share in self._ranks.gather(dict(zip(mine, scores, strict=True))):
            for index, values in share.items():
                setattr(items[index].example, attribute, exact(values))

    def _import(self, reference: str) -> Callable[..., Any]:
        return load_function(reference, self._settings.files.get(reference.rpartition(":")[0]))

    def _state(self) -> dict[str, Tensor]:
        return self.optimizer.state() | self.companions.state()
