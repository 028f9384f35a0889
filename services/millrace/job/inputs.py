"""The files that come with a job, from their names and digests to paths on this machine."""

import hashlib
import posixpath
import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from millrace.errors import Refusal
from millrace.job.schema import Job
from millrace.vocabulary import ModelSpec
from millrace_client.paths import MODEL_FILE


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Inputs:
    """`locate` gives the file with a digest. Model folders are laid out under `scratch`."""

    digests: Mapping[str, str]
    locate: Callable[[str], Path]
    scratch: Path

    def path(self, name: str) -> Path:
        return self.locate(self.digests[name])

    def model_files(self, path: str) -> dict[str, str]:
        """The digests of a model folder that came with the job; empty for any other model."""
        return {n: d for n, d in self._under(f"{path}/").items() if MODEL_FILE.fullmatch(n)}

    def model(self, spec: ModelSpec) -> ModelSpec:
        """With a path that can be loaded here. Equal contents get the same one."""
        if not (files := self.model_files(spec.path)):
            return spec
        targets = {name: self.locate(digest).resolve() for name, digest in sorted(files.items())}
        folder = self.scratch.resolve() / hashlib.sha256(repr(targets).encode()).hexdigest()[:16]
        if not folder.is_dir():
            (staged := self.scratch / uuid.uuid4().hex).mkdir(parents=True)
            for name, target in targets.items():
                (staged / name).symlink_to(target)
            with suppress(OSError):  # another worker was first
                staged.rename(folder)
            shutil.rmtree(staged, ignore_errors=True)
        return replace(spec, path=str(folder), called=spec.path)

    def code_names(self, job: Job) -> list[str]:
        """The job's Python files, their neighbours, and what it includes."""
        models = tuple(f"{model.path}/" for model in job.models)
        python = (n for n in self.digests if n.endswith(".py") and not n.startswith(models))
        return list(dict.fromkeys([*job.code, *python, *job.include]))

    def code(self, job: Job, into: Path) -> dict[str, Path]:
        """Copies each Python file that the job names, with what stands beside and below it."""
        paths, wanted = {}, set(self.code_names(job))
        for index, name in enumerate(job.code):
            prefix, root = name.removesuffix(base := posixpath.basename(name)), into / str(index)
            try:
                for inner, digest in self._under(prefix).items():
                    if prefix + inner in wanted:
                        (root / inner).parent.mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(self.locate(digest), root / inner)
            except FileExistsError, NotADirectoryError, IsADirectoryError:
                raise Refusal(f"{prefix + inner} is both a file and a folder") from None
            paths[name] = root / base
        return paths

    def _under(self, prefix: str) -> dict[str, str]:
        """By their names from there, none of which can lead out of a folder."""
        found = {n[len(prefix) :]: d for n, d in self.digests.items() if n.startswith(prefix)}
        return {
            name: digest
            for name, digest in found.items()
            if all(p not in ("", ".", "..") and len(p.encode()) < 256 for p in name.split("/"))
        }
