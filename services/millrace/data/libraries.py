"""Records that come from a library in place of a file."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from millrace.data.formats import Records, from_objects
from millrace.errors import Refusal, describe


def read_hub(name: str, config: str | None, split: str, revision: str | None) -> Records:
    import datasets

    def rows() -> Iterator[dict[str, Any]]:
        datasets.disable_progress_bars()
        loaded = datasets.load_dataset(name, config, split=split, revision=revision)
        # As Arrow, so that no image is decoded.
        for batch in loaded.with_format("arrow").iter(256):
            yield from batch.to_pylist()

    return from_objects(name, _explained(f"the hub does not give data set {name}", rows()))


def generate(task: str, size: int, seed: int, options: Mapping[str, Any]) -> Records:
    """Rows of a reasoning-gym task, with what its verifier needs."""
    if not find_spec("reasoning_gym"):
        raise Refusal("reasoning_gym: install millrace[reasoning-gym] for the api and for rollout")
    import reasoning_gym

    def rows() -> Iterator[dict[str, Any]]:
        for entry in reasoning_gym.create_dataset(task, size=size, seed=seed, **options):
            own = {"reasoning_gym": {"task": task, "options": options}}
            yield {"prompt": entry.pop("question"), **entry, **own}

    return from_objects(task, _explained(f"reasoning-gym does not make {task}", rows()))


def _explained(fault: str, rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    try:
        yield from rows
    except Exception as error:
        raise Refusal(f"{fault}: {describe(error)}") from error
