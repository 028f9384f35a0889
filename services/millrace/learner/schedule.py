"""The learning rate of each step."""

import math

from millrace.job.sections import Train


def learning_rate(train: Train, step: int, steps: int) -> float:
    """Warm-up reaches the full rate at its last step. Decay would reach its floor after `steps`."""
    if step <= train.warmup_steps:
        return train.learning_rate * step / train.warmup_steps
    if train.schedule == "constant":
        return train.learning_rate
    done = min(1.0, (step - 1 - train.warmup_steps) / max(1, steps - train.warmup_steps))
    left = 1 - done if train.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return train.min_learning_rate + (train.learning_rate - train.min_learning_rate) * left
