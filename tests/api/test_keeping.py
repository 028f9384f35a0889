"""Owners, repeated requests, limits, and what stays on the disk."""

import os
import shutil

import pytest
from fastapi.testclient import TestClient

from millrace.api import submissions
from millrace.api.service import create_app
from millrace.job.folder import Attempt, JobFolder, Superseded
from tests.api.conftest import DIGEST, ROWS


def upload(api, content):
    return api.post("/v1/files", content=content).json()["digest"]


def test_a_job_records_whose_token_sent_it_and_tokens_change_without_a_restart(
    settings, body, tmp_path
):
    (tokens := tmp_path / "tokens").write_text("\ufeff# the team\r\nalpha one\r\n\r\nbeta  two\r\n")
    api = TestClient(create_app(settings.model_copy(update={"token": None, "token_file": tokens})))

    def submit(token, key):
        api.headers["Authorization"] = f"Bearer {token}"
        api.post("/v1/files", content=ROWS)
        return api.post("/v1/jobs", json=body(), headers={"Idempotency-Key": key})

    assert [submit(token, "same").json()["owner"] for token in ("one", "two")] == ["alpha", "beta"]
    tokens.write_text("beta two")
    assert [submit(token, "k").status_code for token in ("one", "beta", "two")] == [401, 401, 201]


def test_a_submission_that_is_sent_again_makes_no_second_job(api, body, settings):
    key = {"Idempotency-Key": "k"}
    first = api.post("/v1/jobs", json=body(), headers=key).json()["id"]
    restarted = TestClient(create_app(settings), headers=api.headers)
    assert restarted.post("/v1/jobs", json=body(), headers=key).json()["id"] == first
    assert api.post("/v1/jobs", json=body(seed=1), headers=key).status_code == 409
    assert len(api.get("/v1/jobs").json()) == 1


def test_a_paused_job_goes_to_the_back_of_the_queue(api, body):
    assert [api.post("/v1/jobs", json=body(name)).json()["ahead"] for name in "abc"] == [0, 1, 2]
    assert api.post("/v1/jobs/a/pause").json()["state"] == "paused"
    assert api.get("/v1/jobs/c").json()["ahead"] == 1
    assert api.post("/v1/jobs/a/resume").json()["ahead"] == 2


def test_a_job_paused_just_as_a_learner_takes_it_stays_paused(api, body, settings):
    api.post("/v1/jobs", json=body("a"))
    learner = Attempt(JobFolder(settings.storage / "jobs/a"))
    queued = learner.folder.status()
    assert api.post("/v1/jobs/a/pause").json()["state"] == "paused"
    with pytest.raises(Superseded):
        learner.set_status(queued.model_copy(update={"state": "running"}))
    assert api.get("/v1/jobs/a").json()["state"] == "paused"


def test_deleting_a_job_frees_the_uploads_that_only_it_used(api, body, settings):
    own, unused = upload(api, ROWS * 2), upload(api, b"never named")
    first = body("first", eval="own.jsonl")
    api.post("/v1/jobs", json=first | {"files": first["files"] | {"own.jsonl": own}})
    api.post("/v1/jobs", json=body("second"))
    assert api.delete("/v1/jobs/first").status_code == 409
    api.post("/v1/jobs/first/cancel")
    assert api.delete("/v1/jobs/first").status_code == 204
    left = {path.name for path in settings.storage.glob("*/*")}
    assert left == {"second", DIGEST, unused}
    for digest in (DIGEST, unused):
        os.utime(settings.storage / "files" / digest, (0, 0))
    api.post("/v1/jobs", json=body("third"))
    assert [api.get(f"/v1/files/{each}").status_code for each in (DIGEST, unused)] == [200, 404]


def test_a_folder_is_taken_only_if_it_is_empty_or_a_submission_was_cut_off_in_it(
    api, body, settings
):
    for name, file in (("foreign", "notes"), ("cut", ".millrace-submission")):
        (settings.storage / "jobs" / name / "inputs").mkdir(parents=True)
        (settings.storage / "jobs" / name / file).touch()
    assert [api.post("/v1/jobs", json=body(n)).status_code for n in ("foreign", "cut")] == [
        409,
        201,
    ]


@pytest.mark.parametrize(("name", "text"), [("status.json", "{"), ("folder.json", '{"format": 2}')])
def test_a_job_that_cannot_be_read_is_named_and_hides_no_other(api, body, settings, name, text):
    for job in ("bad", "good"):
        api.post("/v1/jobs", json=body(job))
    (settings.storage / "jobs/bad" / name).write_text(text)
    assert [job["id"] for job in api.get("/v1/jobs").json()] == ["good"]
    assert "jobs/bad" in api.post("/v1/jobs/bad/resume").json()["detail"]
    assert (settings.storage / "jobs/bad" / name).read_text() == text


def test_an_uploaded_model_has_no_pickle_and_its_names_lead_nowhere(
    api, body, models, settings, tmp_path
):
    sent = {f"./m/{path.name}": upload(api, path.read_bytes()) for path in models().iterdir()}
    stray = dict.fromkeys(("./m/../../../../out.json", "./m/pytorch_model.bin"), DIGEST)
    job = body("one", model="./m")
    assert (
        api.post("/v1/jobs", json=job | {"files": job["files"] | sent | stray}).status_code == 201
    )
    assert not list(tmp_path.rglob("out.json"))
    assert ".bin" not in (settings.storage / "jobs/one/folder.json").read_text()
    del sent["./m/model.safetensors"]
    refused = api.post("/v1/jobs", json=job | {"id": "two", "files": job["files"] | sent | stray})
    assert "no pickle is taken" in refused.json()["detail"]


def test_a_job_keeps_the_model_of_an_earlier_one_that_is_deleted(api, body, models, settings):
    api.post("/v1/jobs", json=body("first"))
    assert "has no model" in api.post("/v1/jobs", json=body(model="job:first")).json()["detail"]
    shutil.copytree(models(), settings.storage / "jobs/first/model")
    api.post("/v1/jobs", json=body("second", model="job:first"))
    for job in ("first", "second"):
        api.post(f"/v1/jobs/{job}/cancel")
    api.delete("/v1/jobs/first")
    resumed = api.post("/v1/jobs/second/resume")
    assert resumed.is_success, resumed.text


def test_a_full_queue_refuses(api, body, monkeypatch):
    monkeypatch.setattr(submissions, "MAX_QUEUED", 2)
    assert [api.post("/v1/jobs", json=body()).status_code for _ in range(3)] == [201, 201, 429]
