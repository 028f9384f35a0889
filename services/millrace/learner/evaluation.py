"""Scores held-out rows with one version of the weights."""

import math
from collections.abc import Iterator

from millrace.learner.batches import Starved
from millrace.learner.exchange import Exchange
from millrace.learner.prompting import Prompter
from millrace.learner.summary import Line, count_samples
from millrace.objectives.tally import Tally
from millrace.vocabulary import Group

_WINDOW = 4096  # rows in flight


def evaluate(step: int, prompter: Prompter, exchange: Exchange, threshold: float) -> Line:
    """The line for evals.jsonl. Version `step` must stay the newest until this returns."""
    ks = sorted({prompter.samples, *(2**n for n in range(prompter.samples.bit_length()))})
    tally, error = Tally(), None
    for group in _groups(step, prompter, exchange):
        error = group.error or error
        scopes = [f"agent/{group.agent}"] if len(prompter.order.agents) > 1 else []
        rewards = [sample.reward for sample in group.samples if sample.reward is not None]
        count_samples(tally, group, scopes)
        tally.add("unscored", [index >= len(rewards) for index in range(prompter.samples)])
        successes = sum(reward >= threshold for reward in rewards)
        for k in (k for k in ks if k <= len(rewards)):
            tally.add(f"pass@{k}", pass_at(k, successes, len(rewards)), scopes)
    means = tally.means()
    if "reward" not in means and error:
        raise Starved(f"no sample of the evaluation was scored: {error}")
    return {"step": step, "rows": len(prompter.order), "reward": None, **means}


def pass_at(k: int, successes: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a success."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)


def _groups(step: int, prompter: Prompter, exchange: Exchange) -> Iterator[Group]:
    """In the order of the rows, so that sums do not depend on which came first."""
    rows, issued = len(prompter.order), 0
    arrived: dict[int, Group] = {}
    for number in range(rows):
        while number not in arrived:
            horizon = min(rows, number + _WINDOW)
            exchange.issue(prompter.prompts(range(issued, horizon), step, evaluation=step))
            issued = horizon
            arrived |= {group.ticket.number: group for group in exchange.receive(step)}
        yield arrived.pop(number)
