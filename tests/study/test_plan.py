"""Study files."""

from pathlib import Path

import pytest

from millrace.errors import Refusal
from millrace.study.plan import load_study
from millrace_client import Refused

STUDIES = Path(__file__).parents[2] / "recipes/studies"
TEXT = """\
base: jobs/job.yaml
seeds: [3, 4]
arms:
  first:
  second: {model: "arm:first", train: {learning_rate: 1e-4}, data: other.jsonl}
"""


@pytest.fixture
def study_file(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.yaml").write_text(
        "{model: org/m, data: rows.jsonl, reward: exact, train: {steps: 9}}"
    )
    for name in ("jobs/rows.jsonl", "other.jsonl"):
        (tmp_path / name).write_text('{"prompt": "a"}\n')

    def write(text=TEXT):
        (tmp_path / "study.yaml").write_bytes(text.encode())
        return tmp_path / "study.yaml"

    return write


def test_each_arm_lies_over_the_base_and_needs_the_run_of_its_own_seed(study_file):
    trials = load_study(study_file(), ["train.learning_rate=0.5"]).trials
    assert [t.key for t in trials] == [
        f"{arm}/seed-{n}" for n in (3, 4) for arm in ("first", "second")
    ]
    found = [(t.job.train.steps, t.job.train.learning_rate, t.job.files) for t in trials[:2]]
    assert found == [(9, 0.5, ["jobs/rows.jsonl"]), (9, 1e-4, ["other.jsonl"])]
    assert trials[3].needs == {"arm:first": trials[2]}
    assert trials[3].untrained().settings["model"]["path"] == "org/m"


def test_a_byte_order_mark_and_crlf_change_nothing(study_file):
    assert load_study(study_file()) == load_study(study_file("\ufeff" + TEXT.replace("\n", "\r\n")))


def test_a_change_of_data_reaches_the_runs_that_depend_on_it(study_file, tmp_path):
    def changed_by(name):
        before = load_study(study_file()).trials[:2]
        (tmp_path / name).write_text('{"prompt": "b"}\n')
        after = load_study(study_file()).trials[:2]
        return [a.fingerprint != b.fingerprint for a, b in zip(before, after, strict=True)]

    assert changed_by("other.jsonl") == [False, True]
    assert changed_by("jobs/rows.jsonl") == [True, True]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("seeds", "seedz", "study.yaml: seedz: unknown setting; did you mean seeds"),
        ("3, 4", "3, 3", "seeds: one stands twice"),
        ("base: jobs/job.yaml", "", "base: is required"),
        ("jobs/job", "none", "cannot read the job file .*none.yaml"),
        ("learning_rate", "learing_rate", "arm second: train.learing_rate: unknown setting"),
        ("other.jsonl", "absent.jsonl", "arm second: the job names absent.jsonl"),
        ("arm:first", "arm:second", "arm second: arm:second must name an arm that trains"),
        ("first:\n", "first: {seed: 1}\n", "arms.first.seed: is set by the study"),
        ("second:", "First:", "would clash with first"),
        ("seeds: [3, 4]", "window: [5, 10]", "arm first: has 9 steps, but the window ends at 10"),
        ("first:\n", "first: [\n", "study.yaml, line"),
    ],
)
def test_a_mistake_is_refused_with_its_place(study_file, old, new, cause):
    with pytest.raises((Refusal, Refused), match=cause):
        load_study(study_file(TEXT.replace(old, new)))


@pytest.mark.parametrize(
    "name", ["sapo", "reinforce-pp", "sdpo-arithmetic", "sdpo-spelling", "teachers", "staleness"]
)
def test_each_published_study_passes_the_job_schema_in_both_sizes(name):
    full, small = (load_study(STUDIES / f"{name}{size}.yaml").trials for size in ("", "-small"))
    assert [t.job.algorithm["name"] for t in full] == [t.job.algorithm["name"] for t in small]
    assert {t.job.model.path for t in small} == {"HuggingFaceTB/SmolLM2-135M-Instruct"}
    assert len({t.job.seed for t in small}) == len({t.job.seed for t in full}) == 3
