"""Runs a deployment's containers as local processes.

Each has a loopback address of its own, so ports stay as they are, and a folder that stands for /,
in which only what it mounts exists. It inherits none of this environment.
"""

import os
import random
import re
import shutil
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from millrace.background import repeating
from millrace.launch import redis_server
from millrace.launch.supervisor import Child
from tests.deploy.tools import run, tool

_ON_ONE_MACHINE = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
_MOUNTED = re.compile(r"(?<![\w./])/(?=(secrets|storage|cache|models|prometheus|etc/prometheus)\b)")


@dataclass
class Container:
    name: str
    image: str  # a target of the Dockerfile, or the name of another image
    command: list
    env: dict
    mounts: dict  # each path with the local file or folder that is there
    hostnames: list = field(default_factory=list)


class Network:
    def __init__(self, folder, images, containers):
        self._folder, self._images = folder, images
        self.containers = {each.name: each for each in containers}
        subnet = f"127.{random.randint(1, 254)}.{random.randint(1, 254)}"
        self.addresses = {name: f"{subnet}.{n}" for n, name in enumerate(self.containers, 1)}
        self._hosts = {host: self.addresses[c.name] for c in containers for host in c.hostnames}
        self.children = {}
        for container in containers:
            for target, source in container.mounts.items():
                (link := self.path(container.name, target)).parent.mkdir(0o755, True, True)
                link.symlink_to(source)

    def path(self, name, inner):
        return self._folder / name / inner.lstrip("/")

    def resolve(self, text):
        """Puts an address in place of each known host name that has a port."""
        return re.sub(r"[\w.-]+(?=:\d)", lambda host: self._hosts.get(host[0], host[0]), text)

    def execute(self, name, *command, **options):
        """As `docker exec` would."""
        own = [word.replace("127.0.0.1", self.addresses[name]) for word in command]
        own = [self._inside(name, word) for word in own]
        return run(*own, env=self._environment(name), cwd=self._folder, **options)

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    @contextmanager
    def running(self, *names):
        """Whatever ends is started again, as by a restart policy."""
        try:
            for name in names:
                command = [self._inside(name, word) for word in self.containers[name].command]
                self.children[name] = Child(
                    name,
                    ["env", "-C", str(self._folder), *command],
                    lambda name=name: [self._environment(name)],
                    self._folder / f"{name}.log",
                )
            with repeating(lambda: [child.revive() for child in self.children.values()], 0.5):
                yield self
        finally:
            for name, child in self.children.items():
                _stop(child)
                print(f"--- {name}\n{self.log(name)[-3000:]}")

    def _inside(self, name, text):
        text = _MOUNTED.sub(f"{self._folder / name}/", self.resolve(text))
        return re.sub(r"0\.0\.0\.0|<pod IP>", self.addresses[name], text)

    def _environment(self, name):
        container = self.containers[name]
        env = {key: self._inside(name, value) for key, value in container.env.items()}
        if advertised := env.get("MILLRACE_ADVERTISE"):
            env["MILLRACE_ADVERTISE"] = self._hosts.get(advertised, advertised)
        (home := self.path(name, "home")).mkdir(parents=True, exist_ok=True)
        return {"PATH": self._path(container.image), "HOME": str(home)} | _ON_ONE_MACHINE | env

    def _path(self, image):
        if image.startswith("valkey/"):
            return f"{self._valkey()}:{os.defpath}"
        if image.startswith("prom/"):
            return f"{Path(tool('prometheus')).parent}:{os.defpath}"
        built = self._images(image)
        return f"{built.inside(built.env['PATH'])}:{Path(shutil.which('bwrap')).parent}"

    def _valkey(self):
        """The server on this machine may be Redis's, under its own name."""
        if not (folder := self._folder / "valkey-bin").exists():
            folder.mkdir()
            server = Path(redis_server.find_server())
            (folder / "valkey-server").symlink_to(server)
            (folder / "valkey-cli").symlink_to(server.with_name(server.name[:-6] + "cli"))
        return folder


def _stop(child):
    """torchrun's ranks leave its process group, but would end with its container."""
    descendants = []
    with suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(child.pids[0]).children(recursive=True)
    child.stop()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
