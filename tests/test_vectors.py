"""Reference numbers from other implementations, through the functions that the services call."""

import json
import math
import os
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

from millrace.errors import Refusal
from millrace.learner.summary import teachers_used
from millrace.objectives import advantages, sdpo
from millrace.objectives.example import Example
from millrace.objectives.loss import Totals, example_loss
from millrace.objectives.settings import Algorithm, Correction, Kl, Overlong
from millrace.objectives.tally import Tally
from tests.support import job_with

PATH = os.environ.get("MILLRACE_VECTORS") or Path(__file__).parent / "vectors/objectives.json"
VECTORS = json.loads(Path(PATH).read_text())


def tensor(values):
    """None becomes NaN."""
    return torch.tensor(np.array(values, dtype=np.float64))


def algorithm_from(settings, **more):
    nested = {"correction": Correction, "kl": Kl}
    given = {k: nested[k](**v) if k in nested and v else v for k, v in settings.items()}
    assert given.keys() <= {field.name for field in fields(Algorithm)}
    return Algorithm(**{"correction": None} | more | given)


def examples_from(inputs):
    """As in the learner, an example holds only the tokens that count."""
    masks = [torch.tensor(row, dtype=torch.bool) for row in inputs["mask"]]
    rewards = inputs.get("rewards", [0.0] * len(masks))
    masks = [mask & (reward is not None) for mask, reward in zip(masks, rewards, strict=True)]

    def chosen(name, index):
        return tensor(inputs[name][index])[masks[index]] if name in inputs else None

    examples = []
    for index, mask in enumerate(masks):
        behaviour = chosen("behaviour_logprobs", index)
        examples.append(
            Example(
                group=inputs.get("group_ids", [0] * len(masks))[index],
                reward=rewards[index],
                behaviour=tensor([0.0] * int(mask.sum())) if behaviour is None else behaviour,
                proximal=chosen("proximal_logprobs", index),
                reference=chosen("reference_logprobs", index),
                teacher=chosen("teacher_logprobs", index),
                advantages=chosen("advantages", index),
                self_taught=bool(inputs.get("has_teacher", [0] * len(masks))[index]),
            )
        )
    return examples, masks


def spread(values, masks):
    return [
        torch.zeros(len(mask), dtype=torch.float64).masked_scatter(mask, row).tolist()
        for row, mask in zip(values, masks, strict=True)
    ]


def advantage(settings, inputs):
    algorithm = algorithm_from(settings, anchor="proximal")
    examples, masks = examples_from(inputs)
    if algorithm.distils:
        found = {"advantages": [advantages.opd(each, None, algorithm) for each in examples]}
    else:
        found = {
            "advantages": advantages.advantages(examples, algorithm),
            "returns": [advantages.returns(each, algorithm) for each in examples],
        }
    return {name: spread(values, masks) for name, values in found.items()}


def loss_and_gradient(algorithm, inputs):
    examples, masks = examples_from(inputs)
    leaves = [tensor(row).requires_grad_() for row in inputs.get("logits") or inputs["logprobs"]]
    total = 0
    for index, (example, mask) in enumerate(zip(examples, masks, strict=True)):
        logprobs, divergence = leaves[index][mask], None
        if "logits" in inputs:
            student = logprobs.log_softmax(-1)
            teacher = tensor(inputs["teacher_logits"][index])[mask].log_softmax(-1)
            tokens = torch.tensor(inputs["token_ids"][index], dtype=torch.long)[mask, None]
            logprobs, example.teacher = (x.gather(1, tokens)[:, 0] for x in (student, teacher))
            if algorithm.divergence != "sampled":
                divergence = sdpo.divergence(student, teacher, algorithm)
        total += example_loss(example, logprobs, algorithm, Totals.of(examples), divergence)[0]
    total.backward()
    return {"loss": total.item(), "grad": [leaf.grad.tolist() for leaf in leaves]}


def policy_loss(settings, inputs):
    estimator = "grpo" if "advantages" in inputs else "opd"
    return loss_and_gradient(algorithm_from(settings, estimator=estimator), inputs)


def sdpo_loss(settings, inputs):
    return loss_and_gradient(algorithm_from(settings, form="hybrid"), inputs)


def sdpo_context(settings, inputs):
    found = {}
    for group in set(inputs["group_ids"]):
        rows = [index for index, each in enumerate(inputs["group_ids"]) if each == group]
        rewards, feedback = ([inputs[name][i] for i in rows] for name in ("rewards", "feedback"))
        hints = sdpo.hints(rewards, feedback, algorithm_from(settings))
        for row, hint in zip(rows, hints, strict=True):
            sibling = None if hint.demonstration is None else rows[hint.demonstration]
            found[row] = sibling, hint.feedback is not None, hint != (None, None)
    columns = map(list, zip(*(found[row] for row in sorted(found)), strict=True))
    return dict(zip(("demonstration", "uses_feedback", "has_teacher"), columns, strict=True))


def teacher_routing(settings, inputs):
    try:
        job = job_with(algorithm="mopd", **settings | {"teachers": dict(settings["teachers"])})
    except Refusal:
        return {"error": "config"}
    agents = [name or "default" for name in inputs["agent_names"]]
    try:
        aliases = [job.teacher_for(agent) for agent in agents]
    except Refusal:
        return {"error": "routing"}
    used = teachers_used(job, agents)
    return {
        "aliases": aliases,
        "served_by": [job.router.instance(alias) for alias in aliases],
        "distinct_aliases": used["teacher_aliases"],
        "distinct_checkpoints": used["teacher_checkpoints"],
    }


def opd_metrics(settings, inputs):
    tally = Tally()
    for chunk in inputs["chunks"]:
        tally.add("signal", chunk)
    return (
        {"mean": mean, "std": tally.std("signal")}
        if (mean := tally.means().get("signal")) is not None
        else {}
    )


def overlong_penalty(settings, inputs):
    overlong = Overlong(settings["buffer"], settings["factor"])
    algorithm = Algorithm(overlong=overlong, max_length=settings["max_length"])
    pairs = zip(inputs["rewards"], inputs["lengths"], strict=True)
    return {"rewards": [r + advantages.overlong_penalty(length, algorithm) for r, length in pairs]}


def teacher_ema(settings, inputs):
    teacher = tensor(inputs["teacher"])
    for student in inputs["students"]:
        sdpo.follow(teacher, tensor(student), settings["rate"])
    return {"teacher": teacher.tolist()}


def assert_close(got, expected, place):
    if isinstance(expected, list):
        assert len(got) == len(expected), place
        for index, pair in enumerate(zip(got, expected, strict=True)):
            assert_close(*pair, f"{place}[{index}]")
    elif isinstance(expected, int | float):
        bound = VECTORS["tolerance"]["atol"] + VECTORS["tolerance"]["rtol"] * abs(expected)
        assert math.isfinite(got), place
        assert abs(got - expected) <= bound, f"{place}: {got} is not {expected}"
    else:
        assert got == expected, place


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
def test_the_reference_numbers_are_matched(case):
    got = globals()[case["kind"]](case["settings"], case["inputs"])
    assert bool(got) == bool(case["expected"])
    for name, expected in case["expected"].items():
        assert_close(got[name], expected, name)
