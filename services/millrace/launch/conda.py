"""Programs from conda-forge, installed once into the user's cache."""

import asyncio
import shutil
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from millrace.errors import Failure, describe
from millrace_client.terminal import say


def installed(requirement: str, program: str, otherwise: str) -> str:
    """The program's path. `otherwise` is what the user can install if this fails."""
    package, cache = requirement.split()[0], user_cache_path("millrace", ensure_exists=True)
    prefix = cache / package.removesuffix("-server")
    with FileLock(f"{prefix}.lock"):
        if not (prefix / "installed").exists():
            say(
                f"PATH has no {program}; installing conda-forge's {package} in {prefix}", error=True
            )
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                asyncio.run(_install(requirement, prefix))
            except Exception as error:
                raise Failure(
                    f"{package} could not be installed ({describe(error)}). Install {otherwise}."
                ) from None
            (prefix / "installed").touch()
    return str(prefix / "bin" / program)


async def _install(requirement: str, prefix: Path) -> None:
    import rattler

    present = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [requirement], virtual_packages=present)
    await rattler.install(records, prefix, show_progress=False)
