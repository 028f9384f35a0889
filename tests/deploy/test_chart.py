"""What the rendered chart says, beyond being valid."""

import json

import pytest

from tests.deploy.chart import EXAMPLES, helm, of_kind, pods, render, selects

OPERATOR = {"monitoring": {"operator": True}}


def variables(pod):
    return {e["name"]: e.get("value") for e in pod["spec"]["containers"][0]["env"]}


@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_no_pod_meets_a_container_surprise(name):
    for workload, pod in pods(render(EXAMPLES[name])).items():
        (container,), volumes = pod["spec"]["containers"], pod["spec"]["volumes"]
        start = container["startupProbe"]
        assert start["periodSeconds"] * start["failureThreshold"] >= 1800
        assert pod["spec"]["enableServiceLinks"] is False
        assert ('"token"' in json.dumps(volumes)) == (workload == "api")
        assert ("storage" in [each["name"] for each in volumes]) == (workload in ("api", "learner"))
        if workload not in ("api", "redis"):
            (mount,) = (m for m in container["volumeMounts"] if m["mountPath"] == "/dev/shm")
            (volume,) = (each for each in volumes if each["name"] == mount["name"])
            assert volume["emptyDir"]["medium"] == "Memory"
        if workload == "learner":
            seconds = variables(pod)["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]
            assert pod["spec"]["terminationGracePeriodSeconds"] == int(seconds) == 900


def test_teacher_pools_have_their_own_resources_and_nodes():
    objects = render(EXAMPLES["multi-teacher"])
    replicas = {n: d["spec"].get("replicas") for n, d in of_kind(objects, "Deployment").items()}
    assert [replicas[f"one-teacher{pool}"] for pool in ("", "-math", "-large")] == [0, 2, 1]
    assert replicas["one-rollout"] is None  # or each upgrade would undo the autoscaler's work
    for pool, gpus in (("math", 1), ("large", 4)):
        pod = pods(objects)[f"teacher-{pool}"]
        assert variables(pod)["MILLRACE_POOL"] == pool
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": gpus}
        assert ("nodeSelector" in pod["spec"]) == (pool == "large")


def test_only_the_sandbox_gets_its_runtime_and_it_gets_no_other_secret():
    loose = {"type": "Localhost", "localhostProfile": "namespaces.json"}
    own = pods(
        render({"sandbox": {"replicas": 1, "runtimeClassName": "gvisor", "seccompProfile": loose}})
    )
    for name, pod in own.items():
        spec, volumes = pod["spec"], json.dumps(pod["spec"]["volumes"])
        special = "runtimeClassName" in spec, spec["securityContext"]["seccompProfile"] == loose
        assert special == (name == "sandbox",) * 2
        assert ("sandbox_secret" in volumes) == (name in ("sandbox", "rollout"))
        assert ("redis_password" in volumes) == (name != "sandbox")


def test_the_api_keeps_to_the_learners_node_unless_storage_is_shared():
    taint = {"key": "reserved", "operator": "Exists"}
    own = pods(render({"learner": {"tolerations": [taint]}}))
    for name, other in (("api", "learner"), ("learner", "api"), ("learner", "learner")):
        ((term,),) = own[name]["spec"]["affinity"]["podAffinity"].values()
        assert selects(term["labelSelector"], own[other]["metadata"]["labels"])
    assert own["api"]["spec"]["tolerations"] == own["learner"]["spec"]["tolerations"]
    assert not any("affinity" in p["spec"] for p in pods(render(EXAMPLES["multi-host"])).values())


def test_network_policies_admit_what_the_services_do_and_no_other_release():
    objects = render({})
    own = {name: pod["metadata"]["labels"] for name, pod in pods(objects).items()}
    own["test"] = of_kind(objects, "Pod")["one-test"]["metadata"]["labels"]
    strangers = {f"two {n}": p["metadata"]["labels"] for n, p in pods(render({}, "two")).items()}

    def callers(target, port):
        policies = [each["spec"] for each in of_kind(objects, "NetworkPolicy").values()]
        (policy,) = (each for each in policies if selects(each["podSelector"], own[target]))
        return {
            name
            for rule in policy["ingress"]
            if {"port": port} in rule.get("ports", [{"port": port}])
            for name, labels in (own | strangers).items()
            if any(selects(p["podSelector"], labels) for p in rule["from"] if "podSelector" in p)
        }

    assert callers("redis", 6379) == {"api", "learner", "rollout", "teacher"}
    assert callers("api", 8000) == {"rollout", "teacher", "test"}
    assert callers("learner", 50051) == {"rollout", "learner"}
    assert callers("rollout", 50051) == {"rollout"}
    assert callers("learner", 29500) == {"learner"}
    assert callers("rollout", 8000) == callers("teacher", 8000) == set()


def test_each_release_has_its_own_keys_alerts_and_dashboards():
    seen = []
    for namespace in ("a", "b"):
        objects, stack = render(OPERATOR, namespace=namespace), f"{namespace}.one"
        assert variables(pods(objects)["api"])["MILLRACE_NAMESPACE"] == stack
        (endpoint,) = of_kind(objects, "ServiceMonitor")["one-metrics"]["spec"]["endpoints"]
        labels = {each["targetLabel"]: each.get("replacement") for each in endpoint["relabelings"]}
        assert labels == {"stack": stack, "component": None, "instance": None}
        (group,) = of_kind(objects, "PrometheusRule")["one-alerts"]["spec"]["groups"]
        for rule in group["rules"]:
            assert rule["expr"].count("{") == rule["expr"].count(f'{{stack="{stack}"') > 0
        for name, text in of_kind(objects, "ConfigMap")["one-dashboards"]["data"].items():
            board = json.loads(text)
            assert stack in board["templating"]["list"][1]["query"]
            seen += [name, board["uid"], board["title"]]
    assert len(set(seen)) == 12


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"learner": {"hosts": 2}}, "must be ReadWriteMany"),
        ({"learner": {"gpus": 0.5}}, "/learner/gpus"),
        ({"learner": {"replicas": 2}}, "/learner/replicas"),
        ({"rollout": {"replica": 2}}, "replica"),
        ({"rollout": {"replicas": 9, "autoscaling": {"enabled": True}}}, "maxReplicas"),
        ({"teacherPools": {"Big_Pool": {}}}, "Big_Pool"),
        ({"redis": {"url": "redis://cache:6379"}}, "redis.passwordSecret"),
        ({"redis": {"url": "redis://:secret@cache", "passwordSecret": "a"}}, "/redis/url"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
    ],
)
def test_mistaken_values_are_refused_by_name(values, said):
    done = helm("template", values=values, check=False)
    assert done.returncode
    assert said in done.stderr
