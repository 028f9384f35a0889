import pytest

from millrace.errors import Refusal
from millrace.job.folder import Attempt, JobFolder, Status, Superseded
from millrace.learner.journal import Journal, Progress
from tests.support import read_lines


@pytest.fixture
def folder(tmp_path):
    Attempt(JobFolder(tmp_path)).set_status(Status())
    return JobFolder(tmp_path)


def save(journal, step, write=lambda path: (path / "tensors").touch(), keep=1):
    journal.save(Progress(step=step, position=8 * step), write, keep)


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
    with Journal(Attempt(folder)) as old:
        old.append("metrics.jsonl", [{"step": 1, "loss": float("nan")}])
        save(old, 1)
        old.append("metrics.jsonl", [{"step": 2, "from": "old"}])
        with Journal(Attempt(folder)) as new:
            old.append("metrics.jsonl", [{"step": 3, "from": "old"}])
            new.append("metrics.jsonl", [{"step": 2}])
    assert (new.start.step, new.start.position) == (1, 8)
    assert read_lines(folder.path / "metrics.jsonl") == [{"step": 1, "loss": None}, {"step": 2}]


def test_a_save_that_fails_leaves_the_last_checkpoint(folder):
    def fill_the_disk(path):
        (path / "half").touch()
        raise OSError("no space left")

    with Journal(Attempt(folder)) as journal:
        save(journal, 1)
        with pytest.raises(OSError, match="no space"):
            save(journal, 2, fill_the_disk)
        assert list(folder.checkpoints()) == [1]
        assert not list(folder.path.rglob("half"))
        save(journal, 3, keep=2)
        save(journal, 4, keep=2)
    assert list(folder.checkpoints()) == [3, 4]


def test_a_newer_format_is_refused(folder):
    (folder.path / "folder.json").write_text('{"format": 2}')
    with pytest.raises(Refusal, match="has format 2"):
        folder.manifest()
