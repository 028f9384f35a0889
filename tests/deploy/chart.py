"""The chart's manifests, and what a kubelet would make of them."""

import base64
import json

from ruamel.yaml import YAML

from tests.deploy.local import Container
from tests.deploy.tools import ROOT, run, tool

CHART = ROOT / "deploy/helm/millrace"
EXAMPLES = {"default": {}} | {p.stem: YAML(typ="safe").load(p) for p in CHART.glob("examples/*")}


def helm(*arguments, values=None, **options):
    given = () if values is None else (CHART, "--values", "-")
    return run(tool("helm"), *arguments, *given, input=json.dumps(values), **options)


def render(values, release="one", namespace="lab"):
    text = helm("template", release, "--namespace", namespace, values=values).stdout
    yaml = YAML(typ="safe")
    yaml.version = (1, 1)  # as Kubernetes reads it
    return [each for each in yaml.load_all(text) if each]


def of_kind(objects, *kinds):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] in kinds}


def pods(objects):
    """The pod template of each workload, by its name without the release's."""
    workloads = of_kind(objects, "Deployment", "StatefulSet").values()
    return {w["metadata"]["labels"]["millrace/workload"]: w["spec"]["template"] for w in workloads}


def selects(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in selector.get("matchExpressions", ())
    )


def containers(objects, volumes, secrets):
    """One for each replica and hook. `secrets` has those that the operator made."""
    secrets = secrets | {
        name: {key: base64.b64decode(value).decode() for key, value in each["data"].items()}
        for name, each in of_kind(objects, "Secret").items()
    }
    for name, owner in of_kind(objects, "Deployment", "StatefulSet", "Pod").items():
        pod, short = owner["spec"].get("template", owner), owner["metadata"]["labels"]
        (container,) = pod["spec"]["containers"]
        for index in range(owner["spec"].get("replicas", 1)):
            own = f"{short.get('millrace/workload', container['name'])}-{index}"
            hostnames = [
                f"{name}-{index}.{service}"
                if service == owner["spec"].get("serviceName")
                else service
                for service, each in of_kind(objects, "Service").items()
                if each["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
            ]
            sources = {
                volume["name"]: _volume(volume, volumes, own, secrets)
                for volume in pod["spec"].get("volumes", ())
            }
            mounts = {m["mountPath"]: sources[m["name"]] for m in container.get("volumeMounts", ())}
            image = container["image"]
            image = image.rpartition("-")[2] if image.startswith("millrace:") else image
            env = dict(_environment(container, index, secrets))
            yield Container(own, image, container["command"], env, mounts, hostnames)


def _environment(container, index, secrets):
    fields = {
        "status.podIP": "<pod IP>",
        "spec.nodeName": "node",
        "metadata.labels['apps.kubernetes.io/pod-index']": str(index),
    }
    for each in container.get("envFrom", ()):
        yield from ((each["prefix"] + k, v) for k, v in secrets[each["secretRef"]["name"]].items())
    for each in container["env"] or ():
        match each:
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                yield each["name"], fields[path]
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                yield each["name"], secrets[name][key]
            case _:
                yield each["name"], each["value"]


def _volume(volume, volumes, pod, secrets):
    claim = volume.get("persistentVolumeClaim", {}).get("claimName")
    (folder := volumes / (claim or f"{pod}-{volume['name']}")).mkdir(parents=True, exist_ok=True)
    for source in volume.get("projected", {}).get("sources", ()):
        for item in source["secret"]["items"]:
            (folder / item["path"]).write_text(secrets[source["secret"]["name"]][item["key"]])
    return folder
