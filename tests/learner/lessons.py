"""Batches for the trainer. Needs only torch and transformers, as the GPU tests do."""

import numpy as np
import torch

from millrace.learner.lessons import Lesson
from millrace.learner.optimizer import AdamSettings
from millrace.learner.trainer import Trainer, TrainerSettings
from millrace.models.ranks import ALONE
from millrace.vocabulary import Group, Ticket, Trace
from tests import tiny

TEMPERATURE, RATE, ADAM = 0.7, 0.02, AdamSettings(eps=1e-2, max_grad_norm=0.5)


def lessons_for(folder, algorithms, seed=0):
    """Stale groups with holes, one of them flat, and one unscored sample."""
    random, plain, lessons = np.random.default_rng(seed), tiny.plain_model(folder), []
    for number in range(4):
        algorithm, samples, contexts = algorithms[number % len(algorithms)], [], []
        for index, trace in enumerate(tiny.random_traces(random, holes=True)):
            logprobs = tiny.plain_logprobs(plain, trace, TEMPERATURE).detach().numpy()
            stale, teacher = logprobs + random.normal(0, 0.3, (2, len(logprobs))).astype(np.float32)
            reward = 0.5 if number == 2 else None if number == index == 1 else random.random()
            finish = "length" if index == 2 else "stop"
            teacher = teacher if algorithm.distils else None
            samples.append(
                tiny.sample_of(trace, reward, stale, finish=finish, teacher_logprobs=teacher)
            )
            hint = tiny.random_ids(random, 1, 9)
            shown = Trace(np.r_[hint, trace.tokens], np.r_[np.zeros(len(hint), bool), trace.chosen])
            contexts.append((shown,) if algorithm.teaches_itself and index else None)
        lessons.append(Lesson(Group(Ticket(number), "", tuple(samples)), algorithm, (), contexts))
    return lessons


def trainer_for(folder, algorithms, lora=None, device=tiny.CPU, ranks=ALONE, **options):
    options = {"temperature": TEMPERATURE, "adam": ADAM} | options
    return Trainer(
        TrainerSettings(tiny.exact_spec(folder, lora=lora), algorithms, **options), device, ranks
    )


def gradients_of(trainer, lessons):
    """Trains, and returns the gradient of each optimizer step with the step's metrics."""
    found, step = [], trainer.optimizer.step

    def note(rate):
        own = [each.cpu() for each in trainer.optimizer.gradients.values()]
        shards = zip(*trainer.policy.ranks.gather(own), strict=True)
        found.append(torch.cat([part.flatten() for parts in shards for part in parts]))
        return step(rate)

    trainer.optimizer.step = note
    means = trainer.train(lessons, RATE).means()
    trainer.optimizer.step = step
    return torch.stack(found), means
