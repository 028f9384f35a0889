"""Turns closed batches into weight updates. Needs only torch and transformers."""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from millrace.learner.companions import Companions
from millrace.learner.lessons import Item, Lesson, by_algorithm, exact, items_of
from millrace.learner.optimizer import AdamSettings, Optimizer
from millrace.models.policy import Policy, States
from millrace.objectives.advantages import ESTIMATORS, advantages
from millrace.objectives.custom import as_estimator, as_surrogate
from millrace.objectives.loss import Totals, example_loss, is_dead
from millrace.objectives.settings import Algorithm
from millrace.objectives.surrogates import SURROGATES
from millrace.objectives.tally import Tally
from millrace.usercode import load_function
from millrace.vocabulary import ModelSpec


@dataclass(frozen=True)
class TrainerSettings:
    model: ModelSpec
    algorithms: Sequence[Algorithm]
    temperature: float = 1.0
    minibatches: int = 1
    pack_tokens: int | None = None
    adam: AdamSettings = field(default_factory=AdamSettings)
    files: Mapping[str, Path] = field(default_factory=dict)  # the job's code, by name


class Trainer:
    def __init__(self, settings: TrainerSettings, device: torch.device) -> None:
        self._settings = settings
        self._estimators, self._surrogates = dict(ESTIMATORS), dict(SURROGATES)
        for algorithm in settings.algorithms:
            if ":" in (name := algorithm.estimator):
                self._estimators[name] = as_estimator(name, self._import(name))
            if ":" in (name := algorithm.surrogate):
                self._surrogates[name] = as_surrogate(name, self._import(name))
        self.policy = Policy(settings.model, device)
        self.optimizer = Optimizer(self.policy, settings.adam)
        self.companions = Companions(self.policy, self.optimizer.master, settings.algorithms)

    def train(self, batch: Sequence[Lesson], learning_rate: float) -> Tally:
        """One optimizer step for each minibatch of whole groups."""
        items = {lesson: items_of(lesson) for lesson in batch}
        parts = np.array_split(range(len(batch)), min(self._settings.minibatches, len(batch)))
        minibatches = [[item for index in part for item in items[batch[index]]] for part in parts]
        live = self._prepare(minibatches)
        tally = Tally()
        for minibatch in minibatches:
            loss = self._backward(minibatch, [item for item in minibatch if item in live], tally)
            norm = self.optimizer.step(learning_rate)
            tally.add("skipped_updates", not math.isfinite(norm))
            if math.isfinite(norm):
                self.companions.follow()
                tally.add("loss", loss)
                tally.add("grad_norm", norm)
        return tally

    def gather(self) -> dict[str, Tensor]:
        """A host copy of the current version, which later steps leave alone."""
        return {
            name: parameter.detach().to("cpu", self.policy.weights_dtype, copy=True)
            for name, parameter in self.policy.parameters.items()
        }

    def save(self, folder: Path) -> None:
        self._checkpoint("save", folder)

    def load(self, folder: Path) -> None:
        self._checkpoint("load", folder)
        self.optimizer.refresh()
        self.companions.refresh()

    def export(self, folder: Path) -> None:
        """Writes the current version as a `transformers` model."""
        model, weights = self.policy.model, self.gather()
        names = {parameter: name for name, parameter in self.policy.parameters.items()}
        state = {
            key: weights[names[tensor]] if tensor in names else tensor
            for key, tensor in model.state_dict(keep_vars=True).items()
        }
        model.save_pretrained(folder, state_dict=state)
        # It has just recorded the type that the model computes in.
        config = copy.deepcopy(model.config)
        config.dtype = self.policy.weights_dtype
        config.save_pretrained(folder)

    def _prepare(self, minibatches: list[list[Item]]) -> set[Item]:
        """Fills in what is fixed for the whole batch, and returns the items that need a pass."""
        items = [item for minibatch in minibatches for item in minibatch]
        filled = [item for item in items if len(item.example)]
        if anchored := [item for item in filled if item.algorithm.needs_reference]:
            self._score(self.companions.reference, anchored, "reference")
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

    def _backward(self, minibatch: list[Item], live: list[Item], tally: Tally) -> float:
        """Accumulates the minibatch's gradient, a pack at a time, and returns its loss."""
        settings = self._settings
        totals = {
            algorithm: Totals.of([item.example for item in members])
            for algorithm, members in by_algorithm(minibatch).items()
        }
        groups = Counter(lesson.algorithm for lesson in {item.lesson for item in minibatch})
        for algorithm, members in by_algorithm([item for item in live if item.context]).items():
            self.companions.teach(members, algorithm, settings.temperature, settings.pack_tokens)
        total = 0.0
        for indices in self.policy.cut([item.traces for item in live], settings.pack_tokens):
            pack = [live[index] for index in indices]
            states = self.policy.states([item.traces for item in pack])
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
            loss.backward()
            total += loss.item()
        return total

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
        settings = self._settings
        scores = model.score([i.traces for i in items], settings.temperature, settings.pack_tokens)
        for item, values in zip(items, scores, strict=True):
            setattr(item.example, attribute, exact(values))

    def _import(self, reference: str) -> Callable[..., Any]:
        return load_function(reference, self._settings.files.get(reference.rpartition(":")[0]))

    def _checkpoint(self, action: str, folder: Path) -> None:
        from torch.distributed import checkpoint  # slow to import, and not needed to start

        state = {**self.optimizer.state(), **self.companions.state()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                getattr(checkpoint, action)(state, checkpoint_id=folder, no_dist=True)
            except checkpoint.api.CheckpointException as error:  # not an Exception
                raise error.failures[0][0] from None
