"""Scores held-out rows with one version of the weights."""

import math

from millrace.learner.batches import Starved
from millrace.learner.exchange import Exchange
from millrace.learner.prompting import Prompter
from millrace.objectives.tally import Tally

_WINDOW = 4096  # rows in flight


def evaluate(
    step: int, prompter: Prompter, exchange: Exchange, threshold: float
) -> dict[str, float | None]:
    """The line for evals.jsonl. Version `step` must stay the newest until this returns."""
    rows, issued, received = len(prompter.order), 0, 0
    ks = sorted({prompter.samples, *(2**n for n in range(prompter.samples.bit_length()))})
    tally, error = Tally(), None
    while received < rows:
        horizon = min(rows, received + _WINDOW)
        exchange.issue(prompter.prompts(range(issued, horizon), step, evaluation=step))
        issued = horizon
        for group in exchange.receive(step):
            received, error = received + 1, group.error or error
            scopes = [f"agent/{group.agent}"] if len(prompter.order.agents) > 1 else []
            rewards = [sample.reward for sample in group.samples if sample.reward is not None]
            tally.add("reward", rewards, scopes)
            tally.add("unscored", [index >= len(rewards) for index in range(prompter.samples)])
            tally.add("length", [len(sample.logprobs) for sample in group.samples], scopes)
            tally.add("truncated", [sample.finish == "length" for sample in group.samples], scopes)
            for name, value in (item for sample in group.samples for item in sample.extra.items()):
                tally.add(f"extra/{name}", value, scopes)
            successes = sum(reward >= threshold for reward in rewards)
            for k in (k for k in ks if k <= len(rewards)):
                tally.add(f"pass@{k}", pass_at(k, successes, len(rewards)), scopes)
    means = tally.means()
    if "reward" not in means and error:
        raise Starved(f"no sample of the evaluation was scored: {error}")
    return {"step": step, "rows": rows, "reward": None, **means}


def pass_at(k: int, successes: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a success."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)
