"""A running stack, as its users and its operator meet it."""

import json

import httpx
from transformers import AutoModelForCausalLM, AutoTokenizer

from millrace_client import load_job
from tests.support import serving, until


def test_every_service_answers_health_readiness_and_metrics(server, job_file):
    server.train(job_file())
    workers = server.client.workers()
    assert sorted(w["role"] for w in workers) == ["learner", *["rollout"] * 2, *["teacher"] * 2]
    for url in (server.client.url, *(worker["monitor"] for worker in workers)):
        assert url.startswith("http://127.0.0.1:")
        assert [httpx.get(f"{url}/{path}").status_code for path in ("healthz", "readyz")] == [
            200
        ] * 2
        assert "# TYPE millrace_" in httpx.get(f"{url}/metrics").text


def test_both_rollout_replicas_take_work(server, job_file):
    def groups():
        pages = [
            httpx.get(f"{w['monitor']}/metrics").text
            for w in server.client.workers()
            if w["role"] == "rollout"
        ]
        return [
            float(page.split("\nmillrace_generated_groups_total ")[1].split()[0]) for page in pages
        ]

    before = groups()
    server.train(job_file(train={"steps": 12, "max_staleness": 0}))
    assert all(now > then for now, then in zip(groups(), before, strict=True))


def test_the_api_never_loads_torch(server):
    api = serving("api")
    assert not [region.path for region in api.memory_maps() if "libtorch" in region.path]


def test_the_commands_take_a_job_from_submission_to_a_model_that_loads(server, job_file, tmp_path):
    job_id = server.command("submit", job_file(), "--set", "train.steps=3").stdout.strip()
    watched = server.command("watch", job_id)
    assert watched.returncode == 0
    assert "step 3/3  reward " in watched.stdout
    assert f"{job_id}  done       3/3  job" in server.command("list").stdout
    sample = json.loads(server.command("samples", job_id).stdout.splitlines()[0])
    assert sample["prompt"] == f"say {sample['row']}"
    assert server.command("download", job_id, "--output", tmp_path / "out").returncode == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").num_parameters() > 0
    assert server.command("status", "nothing").returncode == 2


def test_a_cancelled_job_makes_way_for_the_next_and_resumes_later(server, job_file):
    client = server.client
    endless = client.submit(load_job(job_file(train={"steps": 10**6}, checkpoint={"every": 2}))).id
    waiting = client.submit(load_job(job_file(train={"steps": 2, "max_staleness": 0}))).id
    until(lambda: client.job(endless).step >= 3)
    assert client.job(waiting).state == "queued"
    client.cancel(endless)
    assert max(line["sampler_gap"] for line in server.finish(waiting).metrics) < 1e-4
    steps = client.job(endless).step + 3
    client.resume(endless, load_job(job_file(train={"steps": steps})))
    run = server.finish(endless)
    assert [line["step"] for line in run.metrics] == list(range(1, steps + 1))
    assert (
        len({(line["row"], line["epoch"]) for line in run.groups}) == len(run.groups) == 4 * steps
    )
