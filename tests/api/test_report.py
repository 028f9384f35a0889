"""The report over REST, and who writes the one in the folder."""

from millrace.job.folder import Attempt, JobFolder, Status
from millrace.report import page


def test_a_running_job_has_a_report_of_its_whole_lines(api, body, settings):
    api.post("/v1/jobs", json=body("one", name="<b>one</b>"))
    assert "No step has been trained" in api.get("/v1/jobs/one/report").text
    folder = JobFolder(settings.storage / "jobs/one")
    Attempt(folder).set_status(Status(state="running", steps=9))
    (folder.path / "metrics.jsonl").write_text('{"step": 1, "seconds": 1, "reward": 0.375}\n{"st')
    reply = api.get("/v1/jobs/one/report")
    assert reply.headers["content-security-policy"].startswith("default-src 'none'")
    shown = ("is running at step 1 of 9", "0.375", "&lt;b&gt;one")
    assert [text for text in shown if text not in reply.text] == []


def test_a_job_that_is_cancelled_in_the_queue_has_a_report_until_it_is_resumed(api, body, settings):
    api.post("/v1/jobs", json=body("one"))
    api.post("/v1/jobs/one/cancel")
    assert "was cancelled" in (report := settings.storage / "jobs/one/report.html").read_text()
    api.post("/v1/jobs/one/resume")
    assert not report.exists()


def test_a_report_that_is_superseded_or_cannot_be_drawn_is_only_logged(api, body, settings, caplog):
    api.post("/v1/jobs", json=body("one"))
    folder = JobFolder(settings.storage / "jobs/one")
    earlier, later = Attempt(folder), Attempt(folder)
    page.leave_report(earlier, Status(state="done"))
    (folder.path / "evals.jsonl").write_text("damaged\n")
    page.leave_report(later, Status(state="done"))
    assert not (folder.path / "report.html").exists()
    assert caplog.text.count("report.html was not written") == 2


def test_a_check_refuses_as_a_submission_does_and_queues_nothing(api, body):
    assert api.post("/v1/checks", json=body()).status_code == 204
    refused = api.post("/v1/checks", json=body(agents={"absent": {}}))
    assert (refused.status_code, "no row has that agent" in refused.text) == (422, True)
    assert api.get("/v1/jobs").json() == []
