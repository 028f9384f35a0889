"""Replays deploy/Dockerfile with no container engine: each stage is a folder that stands for /.

A base image becomes an empty virtual environment. Making the user and installing Debian's packages
are left out, since they would change this machine.
"""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from importlib.metadata import distribution
from pathlib import Path

from tests.deploy.tools import ROOT, run

_PATHS = re.compile(r"(?<![\w./])/(?=(opt|src|wheel|pins|usr/local)\b)")
_ONLY_FOR_CUDA = re.compile(r"^Requires-Dist: (cuda-|nvidia-|triton).*\n", re.M)


def stages():
    """Each stage's name, with its base and its instructions."""
    text = re.sub(r"^#.*\n|\\\n", "", (ROOT / "deploy/Dockerfile").read_text(), flags=re.M)
    found = {}
    for verb, rest in (line.split(maxsplit=1) for line in text.splitlines() if line):
        if verb == "FROM":
            base, _, name = rest.split()
            found[name] = base, (steps := [])
        else:
            steps.append((verb, rest))
    return found


@dataclass
class Image:
    root: Path
    env: dict
    settings: dict = field(default_factory=dict)

    def inside(self, text):
        return _PATHS.sub(f"{self.root}/", text)

    def run(self, command, **env):
        outer = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
        # What is imported is compiled then, and a cache changes only the time.
        quick = {"UV_COMPILE_BYTECODE": "0", "UV_NO_CACHE": "0"}
        env = outer | {k: self.inside(v) for k, v in self.env.items()} | quick | env
        (folder := self.root / self.settings.get("WORKDIR", "/")[1:]).mkdir(0o755, True, True)
        return run("/bin/sh", "-c", self.inside(command), cwd=folder, env=env).stdout


class Builder:
    def __init__(self, folder):
        self._folder, self._built = folder, {}

    def __call__(self, name):
        if name not in self._built:
            base, steps = stages()[name]
            image = self._start(base, self._folder / name)
            for verb, rest in steps:
                self._step(image, verb, rest)
            self._built[name] = image
        return self._built[name]

    def _start(self, base, root):
        if base in stages():
            _copy_tree((parent := self(base)).root, root, parent.root, root)
            return Image(root, dict(parent.env), dict(parent.settings))
        run(sys.executable, "-m", "venv", root / "usr/local")
        if base.startswith("vllm/"):  # which comes with uv
            (root / "usr/local/bin/uv").symlink_to(self("tools").root / "usr/local/bin/uv")
        return Image(root, {"PATH": "/usr/local/bin:/usr/bin:/bin"})

    def _step(self, image, verb, rest):
        if verb == "COPY":
            self._copy(image, *rest.split())
        elif verb == "ENV":
            image.env |= (w.split("=") for w in rest.replace("$PATH", image.env["PATH"]).split())
        elif verb != "RUN":
            image.settings[verb] = rest
        elif "--torch-backend" in rest:
            image.run(rest, UV_OFFLINE=str(int(_lend_torch(image, shlex.split(rest)[-1]))))
        elif "add-user.sh" not in rest and not rest.startswith("apt-get"):
            image.run(rest)

    def _copy(self, image, *words):
        *sources, target = words
        origin = self(sources.pop(0)[7:]).root if words[0].startswith("--from=") else ROOT
        goal = image.root / target[1:]
        (goal if target.endswith("/") else goal.parent).mkdir(parents=True, exist_ok=True)
        sent = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), flags=re.M)
        for source in sources:
            if origin != ROOT:
                _copy_tree(origin / source[1:], goal, origin, image.root)
                continue
            assert any(map(Path(source).is_relative_to, sent)), f".dockerignore hides {source}"
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, goal, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / source, goal)


def _copy_tree(source, goal, old_root, new_root):
    """Scripts name their interpreter by a path that, in real stages, would be the same."""
    shutil.copytree(source, goal, symlinks=True, copy_function=os.link)
    for script in (p for pattern in ("bin/*", "*/*/bin/*") for p in goal.glob(pattern)):
        if script.is_file() and not script.is_symlink():
            text = script.read_bytes()
            if text.startswith(b"#!"):
                script.unlink()
                script.write_bytes(text.replace(bytes(old_root), bytes(new_root)))
                script.chmod(0o755)


def _lend_torch(image, requirement):
    """If the tests run on the release that a step asks for, their build stands in for its own."""
    own = distribution("torch")
    if f"torch=={own.version.partition('+')[0]}" != requirement:
        return False
    (packages,) = image.root.glob("opt/millrace/lib/*/site-packages")
    for name in {file.parts[0] for file in own.files} - {".."}:
        lend = shutil.copytree if name.endswith(".dist-info") else os.symlink  # uv skips links
        lend(own.locate_file(name), packages / name)
    (metadata,) = packages.glob("torch-*.dist-info/METADATA")
    metadata.write_text(_ONLY_FOR_CUDA.sub("", metadata.read_text()))
    return True
