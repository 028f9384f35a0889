"""The rendered chart, run as local processes from the replayed images."""

import shutil

import httpx
import psutil

from millrace_client import Client
from tests.deploy import chart
from tests.deploy.jobs import JUDGE_KEY, finish, job_with_teacher
from tests.deploy.local import Network
from tests.support import until

VALUES = {
    "learner": {"hosts": 2, "gpus": 0},
    "rollout": {"gpus": 0},
    "teacher": {"gpus": 0, "replicas": 0},
    "teacherPools": {"large": {}},
    "sandbox": {"replicas": 1},
    "storage": {"accessMode": "ReadWriteMany"},
    "models": {"existingClaim": "models"},
    "env": {"HF_HUB_OFFLINE": 1},
    "secrets": {"hub": "hub", "jobs": "jobs"},
}
SECRETS = {"hub": {"token": "hf_token"}, "jobs": {"JUDGE_KEY": JUDGE_KEY}}


def test_two_learner_hosts_train_with_a_teacher_pool_and_outlast_an_eviction(
    images, models, tmp_path
):
    teacher = shutil.copytree(models(seed=1), tmp_path / "volumes/models/teacher")
    objects = chart.render(VALUES)
    network = Network(
        tmp_path, images, list(chart.containers(objects, tmp_path / "volumes", SECRETS))
    )
    token, test = network.path("api-0", "/secrets/token").read_text(), network.containers["test-0"]
    url = network.resolve("http://one-api:8000")

    patience, test.env["PATIENCE_SECONDS"] = test.env["PATIENCE_SECONDS"], "0"
    assert "cannot be reached" in network.execute("test-0", *test.command, check=False).stderr
    test.env["PATIENCE_SECONDS"] = patience

    with network.running(*network.containers.keys() - {"test-0"}), Client(url, token) as client:
        network.execute("test-0", *test.command)  # as `helm test` would
        for workload, pod in chart.pods(objects).items():
            if workload not in ("redis", "teacher"):
                _probe(pod["spec"]["containers"][0], network.addresses[f"{workload}-0"])
                hub_token = network.containers[f"{workload}-0"].env.get("HF_TOKEN")
                assert hub_token == (None if workload == "sandbox" else "hf_token")

        pooled = {"path": f"server:{teacher}", "pool": "large"}
        job = client.submit(job_with_teacher(tmp_path, models(), pooled, 10**6))
        until(lambda: client.job(job.id).step > 1, 300, 0.2)
        psutil.Process(network.children["learner-1"].pids[0]).terminate()
        saved = until(lambda: [step for step in client.job(job.id).checkpoints if step], 120, 0.2)[
            0
        ]
        until(lambda: f"from step {saved}" in client.logs(job.id), 300, 0.2)
        until(lambda: client.job(job.id).step > saved, 200, 0.2)
        client.cancel(job.id)

        job = client.submit(job_with_teacher(tmp_path, models(), pooled, 2))
        assert [line["agent/taught/teacher_kl"] > 0 for line in finish(client, job.id)] == [
            True
        ] * 2
        roles = sorted(worker["role"] for worker in client.workers())
        assert roles == ["learner", "learner", "rollout", "teacher"]


def _probe(container, address):
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
        request = container[kind]["httpGet"]
        url = f"http://{address}:{ports[request['port']]}{request['path']}"
        until(lambda url=url: httpx.get(url, trust_env=False).is_success)
