"""`millrace compare`, and the files that it writes."""

import csv
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from millrace.launch.cli import app
from millrace.report.table import Figure
from millrace.report.text import cell
from tests.records import FORMULA, MARKUP, arm, record


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, ["compare", *map(str, arguments)])


def test_names_and_samples_stay_text_in_every_form(compare, tmp_path):
    other = "[a](b) *c* _d_ \x1b[31m\nx;@y"
    folders = arm(tmp_path, FORMULA, [0.25, 0.75]) + arm(tmp_path, other, [1.0])
    outputs = [word for kind in ("html", "md", "csv") for word in ("--output", f"out/r.{kind}")]
    done = compare(*folders, *outputs, "--plots", "out")
    assert (done.exit_code, FORMULA in done.stdout, "\x1b" in done.stdout) == (0, True, False)
    page = (tmp_path / "out/r.html").read_text()
    assert "&lt;script&gt;" in page
    assert not [tag for tag in (MARKUP, "<script", "<i>", "<u>", "\x1b") if tag in page]
    rows = list(csv.reader((tmp_path / "out/r.csv").open()))
    assert rows[1][:3] == ["'" + FORMULA, "Reward", "0.5"]
    assert rows[-1][0].endswith("x;'@y")
    tokens = MarkdownIt().enable("table").parse((tmp_path / "out/r.md").read_text())
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert {FORMULA, "0.500 ± 0.354"} <= {child.content for child in inline}
    assert FORMULA in ElementTree.parse(tmp_path / "out/reward-by-time.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "nowhere is not a job folder"),
        (["run", "--output", "r.pdf"], "must end in one of .html, .md, .csv"),
        (["run", "--output", "run/job.yaml/r.md"], "cannot write run/job.yaml"),
        (["run", "--window", "9-3"], "as in 5-39"),
        (["run", "--window", "1-21"], "the longest run has 20"),
        (["run", "cut"], "metrics.jsonl, line 2: not a JSON object"),
        (["odd"], "metrics.jsonl is damaged"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(compare, tmp_path, arguments, cause):
    record(tmp_path / "run")
    (record(tmp_path / "cut") / "metrics.jsonl").write_text('{"step": 1}\n{"st\n')
    (record(tmp_path / "odd") / "metrics.jsonl").write_text('{"step": 1, "loss": "x"}\n')
    done = compare(*arguments)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("mean", "spread", "shown"),
    [
        (0.53149, 0.0212, "0.531 ± 0.021"),
        (1.0, 0.0, "1.000 ± 0.000"),
        (-12.345, None, "-12.3"),
        (4.2e-4, 3e-5, "(4.20 ± 0.30)e-4"),
        (40.0, 0.0, "40"),
        (65432.1, 120.4, "65,432 ± 120"),
        (0.0, 0.0, "0"),
    ],
)
def test_a_figure_has_three_significant_digits(mean, spread, shown):
    assert cell(Figure(mean, spread, 3)) == shown
