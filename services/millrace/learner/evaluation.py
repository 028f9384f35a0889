"""Scores held-out rows with one version of the weights."""

import math
from collections.abc import Iterator

from millrace.learner.batches import Starved, is_flat
from millrace.learner.exchange import Exchange
from millrace.learner.prompting import Prompter
from millrace.learner.summary import Line, count_samples, readable
from millrace.objectives.tally import Tally
from millrace.vocabulary import Group

_WINDOW = 4096  # rows in flight


def evaluate(
    step: int, prompter: Prompter, exchange: Exchange, threshold: float, keep_all: bool = False
) -> tuple[Line, list[Line]]:
    """The figures and the readable samples. Version `step` must stay the newest meanwhile."""
    ks = sorted({prompter.samples, *(2**n for n in range(prompter.samples.bit_length()))})
    tally, error, samples = Tally(), None, []
    for number, group in enumerate(_groups(step, prompter, exchange)):
        draw, error = prompter.order[number], group.error or error
        scopes = [f"agent/{draw.row.agent}"]
        rewards = [sample.reward for sample in group.samples if sample.reward is not None]
        count_samples(tally, group, scopes)
        tally.add("unscored", [i >= len(rewards) for i in range(prompter.samples)], scopes)
        if len(rewards) > 1:
            tally.add("flat_groups", is_flat(group), scopes)
        successes = sum(reward >= threshold for reward in rewards)
        for k in (k for k in ks if k <= len(rewards)):
            tally.add(f"pass@{k}", pass_at(k, successes, len(rewards)), scopes)
        if keep_all or number < 2:
            samples += readable(step, draw, group, keep_all)
    means = tally.means()
    if "reward" not in means and error:
        raise Starved(f"no sample of the evaluation was scored: {error}")
    return {"step": step, "rows": len(prompter.order), "reward": None, **means}, samples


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
            arrived |= {g.ticket.number - prompter.first: g for g in exchange.receive(step)}
        yield arrived.pop(number)
