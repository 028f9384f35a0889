"""The manual says what the code does. tests/system/test_manual.py trains its examples."""

import re
import shlex
from dataclasses import fields

import pytest
import typer
from ruamel.yaml import YAML

from millrace.job.schema import parse_job
from millrace.launch.cli import app
from millrace.objectives.settings import Algorithm
from millrace.study.plan import StudyFile
from tests.docs import reference
from tests.docs.snippets import PAGES, ROOT, blocks

COMMANDS = typer.main.get_command(app).commands


def snippets(language):
    found = [(page, block) for page in PAGES for block in blocks(page, language)]
    found = [(page, block) for page, block in found if "seriesQuery" not in block]  # not ours
    return pytest.mark.parametrize("block", [pytest.param(b, id=page.name) for page, b in found])


def test_the_reference_is_that_of_the_schema():
    assert reference.PAGE.read_text() == reference.page(), "run `make docs`"


def test_every_setting_of_an_algorithm_and_every_command_is_described():
    text = (ROOT / "docs/algorithms.md").read_text()
    assert [f.name for f in fields(Algorithm) if not re.search(rf"\b{f.name}\b", text)] == []
    text = (ROOT / "docs/services.md").read_text()
    assert [name for name in COMMANDS if not re.search(rf"`(millrace )?{name}\b", text)] == []


@snippets("yaml")
def test_each_yaml_block_is_a_job_a_part_of_one_or_a_study(block):
    settings = YAML(typ="safe").load(block)
    if "arms" in settings:
        assert StudyFile.model_validate({"name": "study"} | settings).arms
    else:
        settings.pop("extends", None)
        assert parse_job({"model": "a/b", "data": "rows", "reward": "math"} | settings).name


@snippets("python")
def test_each_python_block_compiles_and_its_imports_exist(block):
    imports = "\n".join(re.findall(r"^(?:from|import) .*", block, re.MULTILINE))
    exec(imports, {})
    assert compile(block, "block", "exec").co_names


@snippets("sh")
def test_each_shell_block_uses_commands_options_recipes_and_targets_that_exist(block):
    block = block.replace("\\\n", " ")
    for line in re.findall(r"(?:^|\$\(|bin/)millrace ([^)\n]*)", block, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        COMMANDS[name].make_context(name, arguments)
    for target in re.findall(r"^make ([\w-]+)", block, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    assert [p for p in re.findall(r"recipes/[\w./-]+", block) if not (ROOT / p).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
