import shutil

import pytest

from millrace.errors import Refusal
from millrace.job.folder import Attempt, JobFolder, Progress, Status, Superseded
from millrace.learner.journal import Journal
from tests.support import read_lines


@pytest.fixture
def folder(tmp_path):
    Attempt(JobFolder(tmp_path)).set_status(Status())
    return JobFolder(tmp_path)


def journal(folder):
    return Journal(Attempt(folder), folder.status())


def test_a_superseded_attempt_can_neither_write_nor_delete(folder):
    old = Attempt(folder)
    old.write("kept", "first")

    def overtaken_while_saving():
        with old.stage("model") as path:
            Attempt(folder)
            (path / "nested").mkdir(parents=True)

    for action in (
        overtaken_while_saving,
        lambda: old.write("kept", ""),
        lambda: old.delete("kept"),
    ):
        with pytest.raises(Superseded):
            action()
    assert (folder.path / "kept").read_text() == "first"
    assert not (folder.path / "model").exists()


def test_a_new_attempt_cuts_the_histories_at_the_checkpoint_and_shuts_the_old_one_out(folder):
    with journal(folder) as old:
        old.append("metrics.jsonl", [{"step": 1, "loss": float("nan")}])
        (saved := folder.path / "checkpoints/step-000001").mkdir(parents=True)
        progress = old.stamped(Progress(step=1, position=8))
        (saved / "progress.json").write_text(progress.model_dump_json())
        old.append("metrics.jsonl", [{"step": 2, "from": "old"}])
        with journal(folder) as new:
            old.append("metrics.jsonl", [{"step": 3, "from": "old"}])
            new.append("metrics.jsonl", [{"step": 2}])
    assert (new.start.step, new.start.position) == (1, 8)
    assert read_lines(folder.path / "metrics.jsonl") == [{"step": 1, "loss": None}, {"step": 2}]


def test_an_attempt_at_a_deleted_job_cannot_write_to_a_new_one_with_its_id(folder):
    old = Attempt(folder)
    shutil.rmtree(folder.path / "attempts")
    assert [Attempt(folder).number for _ in range(2)][-1] == old.number
    with pytest.raises(Superseded):
        old.write("status.json", "")


def test_a_newer_format_is_refused(folder):
    (folder.path / "folder.json").write_text('{"format": 2}')
    with pytest.raises(Refusal, match="has format 2"):
        folder.manifest()
