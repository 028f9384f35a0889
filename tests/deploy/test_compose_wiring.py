"""The resolved CPU Compose file, run as local processes from the replayed images."""

import json
import re
import shutil
import sys
from dataclasses import dataclass

import httpx
import psutil
import pytest

from millrace_client import Client, Refused
from tests.deploy import compose
from tests.deploy.hub import gated_hub
from tests.deploy.jobs import JUDGE_KEY, finish, job_with_teacher
from tests.deploy.local import Network
from tests.deploy.tools import ROOT, run, tool
from tests.support import until

SERVICES = ("learner", "rollout", "teacher", "api", "sandbox")
HUB_TOKEN = "hf_the_operators_token"


@dataclass
class Box:
    network: Network
    services: dict
    client: Client
    token: str
    teacher: str
    offered_to_hub: list
    http: httpx.Client

    def get(self, url, **query):
        return self.http.get(self.network.resolve(url), params=query).raise_for_status()

    def prometheus(self, path, **query):
        return self.get(f"http://prometheus:9090/api/v1/{path}", **query).json()["data"]

    def series(self, query):
        query = query.replace("$stack", "millrace").replace("$__rate_interval", "1m")
        return self.prometheus("query", query=query)["result"]

    def healthy(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        command = ["sh", "-c", *command] if kind == "CMD-SHELL" else command
        return not self.network.execute(name, *command, check=False).returncode


@pytest.fixture(scope="module")
def box(tmp_path_factory, images, models):
    folder = tmp_path_factory.mktemp("box")
    teacher = shutil.copytree(models(seed=1), folder / "my-models/teacher")
    with gated_hub() as (hub, offered):
        dotenv = f"HF_TOKEN={HUB_TOKEN}\nHF_ENDPOINT={hub}\nMODELS_DIR={teacher.parent}\n"
        dotenv += compose.example("No GPU") + compose.example("A sandbox")
        services = compose.resolve(dotenv, f"MILLRACE_SECRET_JUDGE_KEY={JUDGE_KEY}")
        del services["grafana"]
        network = Network(folder, images, list(compose.containers(services, folder / "volumes")))
        _localise_prometheus(network)
        network.addresses["init"] = network.addresses["redis"]  # it writes where Redis listens
        network.execute("init", *services["init"]["command"])
        manual = (ROOT / "docs/deploy.md").read_text()
        (printing,) = set(re.findall(r"\$\(docker compose exec (?:-T )?api (.+?)\)", manual))
        token = network.execute("api", *printing.split()).stdout.strip()
        # Redis comes last, since services may start in any order.
        with (
            network.running(*SERVICES, "prometheus", "redis"),
            Client(network.resolve("http://api:8000"), token, patient=True) as client,
            httpx.Client(trust_env=False, timeout=30) as http,
        ):
            box = Box(network, services, client, token, f"server:{teacher}", offered, http)
            until(lambda: all(map(box.healthy, ("redis", *SERVICES))), 300, 1)
            yield box


def _localise_prometheus(network):
    """Our configuration, but quicker, and with addresses for names."""
    path = network.path("prometheus", "/etc/prometheus/prometheus.yaml")
    text = path.read_text().replace("15s", "3s")
    text = re.sub(r".*- \w+-\d:8000\n", "", text)  # the workers that do not run
    # The last of the relabelling, so that ours sees the names.
    for name in SERVICES:
        rule = {"source_labels": ["__address__"], "regex": f"{name}:(.*)"}
        rule |= {"target_label": "__address__", "replacement": f"{network.addresses[name]}:$1"}
        text += f"      - {json.dumps(rule)}\n"
    path.unlink()
    path.write_text(text)


@pytest.fixture
def endless(box, models, tmp_path):
    """The id of a job that has begun to train, and goes on."""
    job = box.client.submit(job_with_teacher(tmp_path, models(), box.teacher, 10**6))
    until(lambda: box.client.job(job.id).step > 1, 200, 0.2)
    yield job.id
    box.client.cancel(job.id)


def test_a_job_with_a_teacher_trains_through_the_rest_client(box, models, tmp_path):
    job = box.client.submit(job_with_teacher(tmp_path, models(), box.teacher, 3))
    metrics = finish(box.client, job.id)
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert all(line["agent/taught/teacher_kl"] > 0 == line["unscored"] for line in metrics)
    ran = re.search(
        r'runs_total{overrun="nothing"} (.*)', box.get("http://sandbox:8000/metrics").text
    )
    assert float(ran[1]) > 12
    box.client.download(job.id, tmp_path / "model")
    assert (tmp_path / "model/model.safetensors").is_file()
    assert len({worker["devices"][0]["id"] for worker in box.client.workers()}) == 1
    for name in ("learner", "rollout", "teacher"):
        lines = [json.loads(each) for each in box.network.log(name).splitlines() if each[:1] == "{"]
        assert any(line["job"] == job.id and line.keys() >= {"step", "group"} for line in lines)


def test_a_gated_model_is_refused_at_submission_with_the_remedy(box, tmp_path):
    with pytest.raises(Refused, match=r"org/gated is gated\. Accept its terms.*HF_TOKEN"):
        box.client.submit(job_with_teacher(tmp_path, "org/gated", box.teacher, 1))
    assert set(box.offered_to_hub) == {f"Bearer {HUB_TOKEN}"}


def test_secrets_last_and_stay_where_they_belong(box):
    network = box.network
    files = sorted(network.path("init", "/secrets").glob("*/*"))
    before = [path.read_text() for path in files]
    network.execute("init", *box.services["init"]["command"])
    assert [path.read_text() for path in files] == before
    names = ["secret", "redis.conf", "redis_password", "worker_secret", "token"]
    assert [path.name for path in files] == names
    for name in network.children.keys() - {"api"}:
        readable = network.path(name, "/secrets").glob("*/*")
        assert not any(box.token in path.read_text() for path in readable)
    listed = [p.info["cmdline"] for p in psutil.process_iter(["cmdline"])]
    for secret in (*map(str.strip, before), HUB_TOKEN, JUDGE_KEY):
        assert secret not in str(listed)


def test_prometheus_has_data_for_every_panel_and_alert(box, endless):
    files = (ROOT / "deploy/helm/millrace/files/dashboards").glob("*.json")
    panels = [panel for file in files for panel in json.loads(file.read_text())["panels"]]
    waiting = {t["expr"] for p in panels if p["title"] != "GPU memory" for t in p["targets"]}
    rules = [rule for group in box.prometheus("rules")["groups"] for rule in group["rules"]]
    waiting |= {each for rule in rules for each in re.findall(r"\w+\{.*?\}", rule["query"])}
    assert len(waiting) > 50

    def answered():
        waiting.difference_update([query for query in waiting if box.series(query)])
        return not waiting

    try:
        until(answered, 120, 1)
    finally:
        assert not waiting
    assert {rule["health"] for rule in rules} <= {"ok", "unknown"}
    assert box.prometheus("label/stack/values") == ["millrace"]
    scraped = box.series("max_over_time(up[1m]) == 1")
    assert {each["metric"]["component"] for each in scraped} == set(SERVICES)
    for name in SERVICES:
        page = box.get(f"http://{name}:8000/metrics").text
        assert "millrace_" in page
        run(tool("promtool"), "check", "metrics", input=page)
        if name == "rollout":
            assert "# TYPE millrace_gpu_memory_used_bytes gauge" in page


def test_the_first_panel_answers_as_millrace_status_does(box, endless, monkeypatch):
    board = json.loads((ROOT / "deploy/helm/millrace/files/dashboards/pipeline.json").read_text())
    first = board["panels"][0]
    assert first["title"] == "Which service should I add a GPU to?"
    monkeypatch.setenv("MILLRACE_URL", box.client.url)
    monkeypatch.setenv("MILLRACE_TOKEN", box.token)

    def agree():
        """The answer may change between a scrape and the command."""
        said = run(sys.executable, "-m", "millrace", "status", endless).stdout
        stages = [each["metric"]["stage"] for each in box.series(first["targets"][0]["expr"])]
        return len(stages) == 1 and re.search(f"Steps wait most for (a |the )?{stages[0]}", said)

    assert until(agree, 120)


def test_a_stopped_learner_saves_a_checkpoint_and_goes_on_from_it(box, endless):
    reached = box.client.job(endless).step
    psutil.Process(box.network.children["learner"].pids[0]).terminate()
    saved = until(
        lambda: [s for s in box.client.job(endless).checkpoints if s >= reached], 120, 0.2
    )[0]
    until(lambda: f"from step {saved}" in box.client.logs(endless), 200, 0.2)
    assert until(lambda: box.client.job(endless).step > saved, 200, 0.2)
