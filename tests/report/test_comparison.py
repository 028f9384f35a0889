"""The figures of a report, and what it warns of."""

import json
import re

import pytest

from millrace.report.comparison import Window, compare_folders
from millrace.report.curves import MAX_POINTS, plots
from millrace.report.page import Report
from tests.records import arm, record
from tests.support import write_lines


def report_of(folders, window=None):
    return Report(compare_folders(folders, window))


def figures_of(report):
    return {row.title: row.figures for row in report.results + report.totals}


def test_seeds_are_pooled_over_the_stated_window(tmp_path):
    folders = [
        record(
            tmp_path / str(n),
            seed=n,
            metrics=lambda step, n=n: {"reward": step + 2 * n, "sampler_kl": step},
        )
        for n in range(3)
    ]
    report = report_of(folders, Window(5, 16))
    figures = {title: found for title, (found,) in figures_of(report).items()}
    assert figures["Reward"] == (10.5 + 2, 2, 3)
    assert (figures["Evaluation, before"].mean, figures["Evaluation, after"]) == (
        pytest.approx(0.1),
        (22, 2, 3),
    )
    assert figures["Sampler KL drift (%)"].mean == pytest.approx(100 * (14.5 / 2.5 - 1))
    assert (figures["Step time (s)"].mean, figures["Samples a second"].mean) == (2, 16)
    assert "steps 5 to 16" in report.caption
    assert report_of(folders).comparison.window == (16, 20)
    by_step, by_time, *_ = (plot.curves[0] for plot in plots(report.comparison))
    assert (by_step.x[2], by_time.x[2], by_step.mean[2], by_step.spread[2]) == (3, 6, 5, 2)


def test_only_differences_within_the_spread_of_the_seeds_are_called_so(tmp_path):
    folders = arm(tmp_path, "a", [0.4, 0.6]) + arm(tmp_path, "b", [0.5, 0.7])
    folders += arm(tmp_path, "c", [2.0, 2.1]) + arm(tmp_path, "d", [0.5])
    assert report_of(folders).cautions == [
        "With one seed, a difference cannot be told from chance: d.",
        "Reward: the difference is within the spread of the seeds for a and b.",
        "Evaluation, after: the difference is within the spread of the seeds for a and b.",
    ]


def test_arms_are_named_together_only_if_each_is_within_the_spread_of_each(tmp_path):
    means = {"a": 0.1, "b": 0.2, "c": 0.3, "d": 0.55}
    folders = [f for n, m in means.items() for f in arm(tmp_path, n, [m - 0.1, m + 0.1])]
    assert report_of(folders).cautions[0].endswith("seeds for a, b and c; c and d.")


def test_the_axis_of_a_share_ends_at_1_even_if_its_band_does_not(tmp_path):
    (_, picture), *_ = report_of(arm(tmp_path, "a", [0.0, 1.0])).plots
    ticks = [float(text) for text in re.findall(r">(-?\d\.\d+)<", picture)]
    assert (min(ticks), max(ticks)) == (0, 1)


def test_arms_show_their_differences_and_unequal_budgets(tmp_path):
    report = report_of(
        [
            record(tmp_path / "a", "job"),
            record(tmp_path / "b", "job", steps=40, sampling={"group_size": 4}),
        ]
    )
    assert report.labels == ["job (1)", "job (2)"]
    assert report.comparison.differences() == {
        "sampling.group_size": ["8", "4"],
        "train.steps": ["20", "40"],
    }
    assert report.cautions[:2] == [
        "Budgets differ in steps: job (1) 20, job (2) 40.",
        "Budgets differ in samples a step: job (1) 32, job (2) 16.",
    ]


def test_other_data_under_the_same_name_makes_another_arm(tmp_path):
    for seed, digest in enumerate("ab"):
        provenance = record(tmp_path / digest, seed=seed) / "provenance.json"
        provenance.write_text(json.dumps({"inputs": {"rows.jsonl": digest}}))
    comparison = compare_folders([tmp_path / "a", tmp_path / "b"])
    assert comparison.differences() == {"SHA-256 of rows.jsonl": ["a", "b"]}


def test_what_was_lost_is_counted_and_a_failed_seed_is_named(tmp_path):
    lost = {"loss": None, "grad_norm": None, "filtered_groups": 2, "failed_groups": 1}
    whole = record(
        tmp_path / "a", metrics=lambda step: lost | {"unscored_samples": 5} if step < 3 else {}
    )
    short = record(
        tmp_path / "b", seed=1, steps=4, state="failed", train={"steps": 20, "groups_per_step": 4}
    )
    alone, both = figures_of(report_of([whole])), report_of([whole, short])
    counts = [
        alone[title][0].mean
        for title in ("Non-finite steps", "Samples dropped", "Samples unscored")
    ]
    assert counts == [2, 48, 10]
    assert figures_of(both)["Reward"] == alone["Reward"]
    assert both.cautions == [
        "grpo (seed 0) had a loss or gradient that was not finite in 2 of 20 steps.",
        "grpo (seed 1) failed at step 4 of 20.",
        "grpo (seed 1) did not reach step 20, and is left out of the results.",
    ]


@pytest.mark.parametrize(
    ("algorithm", "line", "said"),
    [
        ("sdpo", {"with_teacher": 0, "flat_groups": 0.5}, "no success to learn from"),
        ("grpo", {"with_teacher": 0, "flat_groups": 1}, "nothing to learn from"),
        ("sdpo", {"with_teacher": 1, "flat_groups": 1}, None),
        ("grpo", {"with_teacher": 0, "flat_groups": 0.9}, None),
    ],
)
def test_a_run_with_no_signal_says_so(tmp_path, algorithm, line, said):
    found = report_of(
        [record(tmp_path / "a", algorithm=algorithm, metrics=lambda _: line)]
    ).cautions
    assert [said in each for each in found] == ([True] if said else [])


def test_a_long_run_makes_a_small_page(tmp_path):
    report = report_of([record(tmp_path / "a", steps=10_000)])
    assert max(len(curve.x) for plot, _ in report.plots for curve in plot.curves) <= MAX_POINTS
    assert len(page := report.html()) < 150_000
    assert all(f"at {step}." in page for step in (1, 10_000))


@pytest.mark.parametrize("value", [0.0, 1.0, -3e-14, 1e30, None])
def test_a_flat_tiny_huge_or_absent_reward_is_drawn(tmp_path, value):
    report = report_of([record(tmp_path / "a", steps=1, metrics=lambda _: {"reward": value})])
    assert ("Reward by step" in report.html()) == (value is not None)


def test_an_episode_is_shown_turn_by_turn(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "multiply"}]}
    turns = [{"role": "user", "content": "2 x 3?"}, call, {"role": "tool", "content": "<6>"}]
    line = {"step": 1, "agent": "sums", "reward": None, "sequences": [turns]}
    write_lines(record(tmp_path / "a") / "samples.jsonl", [line])
    page = report_of([tmp_path / "a"]).html()
    assert page.index("user: 2 x 3?") < page.index("multiply") < page.index("tool: &lt;6&gt;")
