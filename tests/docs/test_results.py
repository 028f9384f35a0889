"""The results page says what the recorded runs give."""

import re

import pytest

from millrace.report.comparison import compare_folders
from millrace.report.page import Report
from tests.docs.snippets import ROOT

STUDIES = sorted(
    path.name.removesuffix("-small.yaml") for path in ROOT.glob("recipes/studies/*-small.yaml")
)


def rows(text):
    lines = re.findall(r"^\|(?!:?---)(.*)\|$", text, re.MULTILINE)
    return {tuple(cell.strip() for cell in line.split("|")) for line in lines}


@pytest.mark.parametrize("name", STUDIES)
def test_each_small_study_has_three_seeds_on_record_and_is_quoted_from_them(name):
    folder = ROOT / "docs/results" / name
    report = Report(compare_folders([folder]))
    assert {len(arm.runs) for arm in report.comparison.arms} == {3}
    assert (folder / "table.md").read_text() == report.markdown()
    before = (ROOT / "docs/results.md").read_text().partition(f"(results/{name}/table.md)")[0]
    quoted = rows(before.split("\n\n")[-2])
    assert len(quoted) > 3
    assert quoted <= rows(report.markdown())
