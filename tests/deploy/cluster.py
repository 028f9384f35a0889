"""A real Kubernetes API server. No controller runs, so it validates objects and starts no pod."""

import json
import os
import secrets
from contextlib import ExitStack, contextmanager

from millrace.launch.stack import free_port
from millrace.launch.supervisor import Child
from tests.deploy import chart
from tests.deploy.tools import run, tool
from tests.support import until


class Cluster:
    def __init__(self, folder):
        self._env = {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}

    def kubectl(self, *arguments, **options):
        return run(tool("kubectl"), *arguments, env=self._env, **options)

    def helm(self, *arguments, **options):
        return chart.helm(*arguments, env=self._env, **options)

    def create(self, namespace, objects, *flags):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("create", "-n", namespace, "--warnings-as-errors", "-f-", *flags, input=text)

    def objects(self, namespace, kinds):
        return json.loads(self.kubectl("get", kinds, "-n", namespace, "-ojson").stdout)["items"]

    def restricted_namespace(self):
        self.kubectl("create", "namespace", name := f"lab-{secrets.token_hex(3)}")
        levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        self.kubectl("label", "namespace", name, *levels)
        return name


@contextmanager
def running(folder):
    store, peer, server = (f"{s}://127.0.0.1:{free_port()}" for s in ("http", "http", "https"))
    key, token = folder / "accounts.key", secrets.token_hex(16)
    run("openssl", "genrsa", "-out", key, "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    flags = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peer,
        },
        "kube-apiserver": {
            "etcd-servers": store,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": server.rpartition(":")[2],
            "cert-dir": folder,
            "token-auth-file": folder / "tokens.csv",
            "disable-admission-plugins": "ServiceAccount",
            "service-cluster-ip-range": "10.96.0.0/16",
            "service-account-issuer": server,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
        },
    }
    address = {"server": server, "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": address}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").touch(0o600)
    (folder / "config").write_text(json.dumps(config))
    with ExitStack() as stack:
        for name, own in flags.items():
            command = [tool(name), *(f"--{flag}={value}" for flag, value in own.items())]
            stack.callback(Child(name, command, lambda: [os.environ], folder / f"{name}.log").stop)
        cluster = Cluster(folder)
        until(lambda: not cluster.kubectl("get", "--raw=/readyz", check=False).returncode, 120)
        yield cluster
