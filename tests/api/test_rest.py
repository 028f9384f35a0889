"""The api alone, with no learner to take its jobs."""

import json
import shutil
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from millrace.api.service import create_app
from millrace.errors import Refusal
from millrace.job.schema import parse_job
from millrace.job.storage import Storage
from millrace_client import load_job
from tests.api.conftest import DIGEST, ROWS


@pytest.mark.parametrize("header", ["", "Bearer wrong", "Bearer worker-secret", "Basic user-token"])
def test_every_v1_path_needs_the_token(api, header):
    paths = api.get("/openapi.json", headers={"Authorization": ""}).json()["paths"]
    routes = [(method, path) for path in paths if path.startswith("/v1") for method in paths[path]]
    assert len(routes) >= 12
    for method, path in routes:
        reply = api.request(method, path, headers={"Authorization": header}, content=b"{not json")
        assert reply.status_code == 401, path


def test_openapi_describes_every_recipe_as_a_valid_job(api):
    described = api.get("/openapi.json").json()
    schema = Draft202012Validator(described | {"$ref": "#/components/schemas/Submission"})
    found = Path(__file__).parents[2].glob("recipes/**/*.yaml")
    recipes = [path for path in found if path.stem != "base" and path.parent.name != "studies"]
    for path in recipes:
        schema.validate({"job": (settings := load_job(path).settings)})
        schema.validate({"job": parse_job(settings).model_dump(mode="json")})
    assert len(recipes) > 10
    assert not schema.is_valid({"job": settings | {"train": {"step": 1}}})


def test_only_workers_fetch_a_jobs_files(api, body):
    api.post("/v1/jobs", json=body("one"))
    worker = {"Authorization": "Bearer worker-secret"}
    assert api.get(f"/worker/one/{DIGEST}").status_code == 401
    assert api.get(f"/worker/one/{DIGEST}", headers=worker).content == ROWS
    assert api.get("/worker/one/%2E%2E", headers=worker).status_code == 404


def test_the_api_does_not_start_without_a_secret(settings):
    with pytest.raises(Refusal, match="MILLRACE_TOKEN_FILE"):
        create_app(settings.model_copy(update={"token": None}))


def test_jobs_queue_in_order_and_leave_the_queue_when_cancelled(api, body, settings):
    for name in ("b", "a"):
        assert api.post("/v1/jobs", json=body(name, name=f"job {name}")).status_code == 201
    assert [job["name"] for job in api.get("/v1/jobs").json()] == ["job b", "job a"]
    assert api.get("/v1/jobs/a").json()["job"]["train"]["max_staleness"] == 1
    assert api.post("/v1/jobs/b/cancel").json()["state"] == "cancelled"
    assert Storage(settings.storage).queue()[0].folder.path.name == "a"
    assert 'millrace_jobs{state="queued"} 1.0' in api.get("/metrics").text
    assert api.post("/v1/jobs/b/resume").json()["state"] == "queued"
    assert api.get("/v1/jobs/b/metrics").json() == []


def test_each_refusal_has_its_status_and_cause(api, body, settings):
    api.post("/v1/jobs", json=body("taken"))
    replies = [
        (api.post("/v1/jobs", json=body(train={"step": 1})), 422, "train.step: unknown"),
        (api.post("/v1/jobs", json=body(digest="0" * 64)), 422, "has not been uploaded"),
        (api.post("/v1/jobs", json=body(digest="../jobs")), 422, "not a SHA-256 digest"),
        (api.post("/v1/jobs", json=body("../outside")), 422, "is not a job id"),
        (api.post("/v1/jobs", json=body("taken")), 409, "exists already"),
        (api.post("/v1/jobs", json=body(name="x" * 2**20)), 413, "at most"),
        (api.post("/v1/jobs/taken/resume"), 409, "pause or cancel it first"),
        (api.get("/v1/jobs/taken/model"), 409, "has no model"),
        (api.get("/v1/jobs/nothing"), 404, "no job nothing"),
    ]
    for reply, status, cause in replies:
        assert (reply.status_code, cause in reply.json()["detail"]) == (status, True), cause
    assert [path.name for path in (settings.storage / "jobs").iterdir()] == ["taken"]


def test_what_a_checkpoint_depends_on_cannot_change_on_resume(
    api, body, settings, models, tmp_path
):
    api.post("/v1/jobs", json=body("one"))
    api.post("/v1/jobs/one/cancel")
    (checkpoint := settings.storage / "jobs/one/checkpoints/step-000004").mkdir(parents=True)
    (checkpoint / "progress.json").write_text('{"step": 4, "position": 32}')
    other = api.post("/v1/files", content=ROWS * 2).json()["digest"]
    for changed, named in [
        (body(seed=1, digest=other), "seed, data: cannot change"),
        (body(algorithm={"clip_high": 0.3}), "algorithm.clip_high: cannot change"),
        (body(model=str(models(seed=1))), "model.path: cannot change"),
        (body(train={"steps": 3}), "train.steps: the job has a checkpoint at step 4"),
    ]:
        assert api.post("/v1/jobs/one/resume", json=changed).json()["detail"].startswith(named)
    moved = str(shutil.copytree(models(), tmp_path / "moved"))
    resaved = api.post("/v1/files", content=ROWS.replace(b"\n", b"\r\n")).json()["digest"]
    same = body(digest=resaved, model=moved, train={"steps": 9})
    resumed = api.post("/v1/jobs/one/resume", json=same).json()
    assert (resumed["state"], resumed["step"], resumed["steps"]) == ("queued", 4, 9)
    for _ in range(2):
        api.post("/v1/jobs/one/cancel")
        larger = body(train={"epochs": 64, "groups_per_step": 32})
        assert api.post("/v1/jobs/one/resume", json=larger).json()["steps"] == 5


def test_a_line_that_is_still_being_written_is_not_served(api, body, settings):
    api.post("/v1/jobs", json=body("one"))
    api.post("/v1/jobs/one/cancel")
    (settings.storage / "jobs/one/metrics.jsonl").write_text('{"step": 1}\n{"step": 2')
    assert api.get("/v1/jobs/one/metrics").json() == [{"step": 1}]
    lines = api.get("/v1/jobs/one/events").text.splitlines()
    step, status = (json.loads(line[5:]) for line in lines if line.startswith("data:"))
    assert (step, status["state"]) == ({"step": 1}, "cancelled")


def test_a_model_whose_checkpoints_are_gone_is_not_trained_over(api, body, settings):
    api.post("/v1/jobs", json=body("one"))
    api.post("/v1/jobs/one/cancel")
    (settings.storage / "jobs/one/model").mkdir()
    assert "would replace it" in api.post("/v1/jobs/one/resume").json()["detail"]
