"""The chart on a real API server, under the `restricted` Pod Security level."""

import pytest

from tests.deploy import cluster as api_server
from tests.deploy.chart import EXAMPLES, of_kind, pods, render

KINDS = "deploy,sts,svc,netpol,secret,cm,pvc,hpa,ing"
EVERYTHING = {
    "image": {"pullSecrets": ["pull"]},
    "sandbox": {"replicas": 2, "runtimeClassName": "gvisor"},
    "secrets": {"hub": "hub", "jobs": "jobs"},
    "cache": {"existingClaim": "cache"},
    "models": {"existingClaim": "models"},
    "env": {"HF_HUB_OFFLINE": 1},
    "learner": {"gpus": 0, "tolerations": [{"operator": "Exists"}], "podAnnotations": {"a": "b"}},
    "teacherPools": {"a-name-of-20-letters": {"priorityClassName": "high"}},
    "redis": {"url": "rediss://redis.example.com:6379", "passwordSecret": "redis"},
    "networkPolicy": {"egress": [{"ports": [{"port": 443}]}]},
    "ingress": {"enabled": True, "host": "millrace.example.com", "tlsSecret": "tls"},
    "monitoring": {"operator": True, "labels": {"release": "prometheus"}},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server.running(tmp_path_factory.mktemp("cluster")) as running:
        running.create("default", [definition("ServiceMonitor"), definition("PrometheusRule")])
        running.kubectl("wait", "--for=condition=established", "crd", "--all")
        yield running


def definition(kind):
    """Enough of the Prometheus Operator's to store one. It checks no field."""
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


def claim(name, mode):
    spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
    kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
    return kind | {"metadata": {"name": name}, "spec": spec}


@pytest.mark.parametrize("name", [*sorted(EXAMPLES), "everything"])
def test_it_installs_upgrades_and_uninstalls(cluster, name):
    values, space = EXAMPLES.get(name, EVERYTHING), cluster.restricted_namespace()
    release = "one" if name in EXAMPLES else "a-release-whose-name-is-as-long-as-helm-allows-it-tob"
    cluster.helm("lint", "--strict", values=values)
    # Helm would only warn of a workload whose pods are going to be refused.
    cluster.create(space, render(values, release, space), "--dry-run=server")

    cluster.helm("install", release, "-n", space, values=values)
    before = cluster.objects(space, KINDS)
    cluster.helm("upgrade", release, "-n", space, "--set", "image.tag=next", values=values)
    after = cluster.objects(space, KINDS)
    (secret,) = (name for name in of_kind(before, "Secret") if name.endswith("-secrets"))
    data = of_kind(before, "Secret")[secret]["data"]
    assert len(set(data.values())) == 4
    assert of_kind(after, "Secret")[secret]["data"] == data
    assert pods(after)["rollout"]["spec"]["containers"][0]["image"] == "millrace:next-gpu"
    (old,), (new,) = of_kind(before, "StatefulSet"), of_kind(after, "StatefulSet")
    assert old != new  # all of the learner's hosts are replaced at once

    cluster.helm("uninstall", release, "-n", space)
    (kept,) = cluster.objects(space, KINDS)
    assert kept["kind"] == "PersistentVolumeClaim"
    assert "deletionTimestamp" not in kept["metadata"]
    cluster.helm("install", release, "-n", space, values=values)
    assert cluster.objects(space, "pvc")[0]["metadata"]["uid"] == kept["metadata"]["uid"]


def test_the_namespace_does_refuse_a_privileged_pod(cluster):
    values = {"rollout": {"volumes": [{"name": "host", "hostPath": {"path": "/"}}]}}
    space = cluster.restricted_namespace()
    with pytest.raises(AssertionError, match="violate PodSecurity"):
        cluster.create(space, render(values, "one", space), "--dry-run=server")


def test_releases_share_a_namespace_and_nothing_in_it(cluster):
    space = cluster.restricted_namespace()
    for release in ("one", "two"):
        cluster.helm("install", release, "-n", space, values={})
    objects = cluster.objects(space, KINDS)
    workloads = of_kind(objects, "Deployment", "StatefulSet").values()
    labels = [each["spec"]["template"]["metadata"]["labels"] for each in workloads]
    for service in of_kind(objects, "Service").values():
        assert sum(service["spec"]["selector"].items() <= own.items() for own in labels) == 1
    secrets = of_kind(objects, "Secret")
    assert secrets["one-secrets"]["data"]["token"] != secrets["two-secrets"]["data"]["token"]


def test_an_existing_claim_is_asked_whether_several_hosts_can_write_it(cluster):
    space = cluster.restricted_namespace()
    cluster.create(
        space, [claim(mode.lower(), mode) for mode in ("ReadWriteOnce", "ReadWriteMany")]
    )

    def install(storage):
        values = {"learner": {"hosts": 2}, "storage": storage}
        return cluster.helm("install", "one", "-n", space, values=values, check=False)

    refused = install({"existingClaim": "readwriteonce", "accessMode": "ReadWriteMany"})
    assert "must be ReadWriteMany" in refused.stderr
    assert install({"existingClaim": "readwritemany"}).returncode == 0
