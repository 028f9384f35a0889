"""A job's sources as tables, and the orders in which training and evaluation draw from them."""

import hashlib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, product
from pathlib import Path

import numpy as np

from millrace.data import formats, libraries
from millrace.data.order import Deck, Indices, Order, permutation
from millrace.data.rows import Layout
from millrace.data.table import Table, write_table
from millrace.errors import Refusal
from millrace.job.data_sections import Source
from millrace.job.inputs import Inputs
from millrace.job.schema import Job

_ORIGIN = {"hub", "config", "split", "revision", "reasoning_gym", "size", "seed", "options"}


def tabulate(job: Job, inputs: Inputs, known: Mapping[str, str], into: Path) -> dict[str, str]:
    """The digest of each table, by a key for its origin. New ones are written in `into`.

    Those that are `known` are not made again, so a hub's data or a generator's stays as it was.
    """
    _refuse_overlap(job)
    tables: dict[str, str] = {}
    for source in job.sources:
        layout = _layout(job, source)
        for name, key in _keys(source, layout, inputs):
            if key in known or key in tables:
                tables[key] = tables.get(key) or known[key]
                continue
            records = _records(source, name, layout, inputs)
            tables[key] = write_table(name, records, staged := into / uuid.uuid4().hex, layout)
            staged.replace(into / tables[key])
    return tables


class Tables:
    """`locate` gives the file for a digest in `digests`."""

    def __init__(
        self, job: Job, inputs: Inputs, digests: Mapping[str, str], locate: Callable[[str], Path]
    ) -> None:
        def tables_of(source: Source) -> list[Table]:
            layout = _layout(job, source)
            keys = _keys(source, layout, inputs)
            return [Table(name, locate(digests[key]), layout) for name, key in keys]

        sources = [tables_of(source) for source in job.data]
        everything = [table for tables in sources for table in tables]
        size, held = sum(map(len, everything)), 0
        # The job's seed has no part in it, so that runs with several share their held-out rows.
        holding = any(each.holdout for each in job.eval_sets.values())
        drawn = permutation(size, 0) if holding else np.arange(size)
        self.evaluations: dict[str, Order] = {}
        for name, each in job.eval_sets.items():
            tables, kept = everything, drawn[held : (held := held + (each.holdout or 0))]
            if each.data:
                tables = [table for source in each.data for table in tables_of(source)]
                kept = permutation(sum(map(len, tables)), 0)[: each.rows]
            self.evaluations[name] = Order([Deck(tables, None, np.sort(kept))])
        if held >= size:
            raise Refusal(f"eval.holdout: takes {held} rows, and the data has only {size}")
        self.training = _training(job, sources, np.sort(drawn[held:]))


def training_digests(job: Job, inputs: Inputs, digests: Mapping[str, str]) -> list[list[str]]:
    return [[digests[k] for _, k in _keys(s, _layout(job, s), inputs)] for s in job.data]


def _training(job: Job, sources: Sequence[Sequence[Table]], kept: Indices) -> Order:
    seed = job.seed if job.train.shuffle else None
    if not any(source.weight for source in job.data):
        return Order([Deck([table for tables in sources for table in tables], seed, kept)])
    edges, decks = [0, *accumulate(sum(map(len, tables)) for tables in sources)], []
    for index, (start, stop) in enumerate(pairwise(edges)):
        if not len(own := kept[(start <= kept) & (kept < stop)] - start):
            raise Refusal(f"eval.holdout: takes every row of {job.data[index].names[0]}")
        decks.append(Deck(sources[index], None if seed is None else seed + (index << 64), own))
    return Order(decks, [source.weight or 1 for source in job.data])


def _layout(job: Job, source: Source) -> Layout:
    columns = {str(name): column for name, column in source.columns.items()}
    return Layout(source.agent, columns, source.template or job.prompt.template)


def _keys(source: Source, layout: Layout, inputs: Inputs) -> Iterator[tuple[str, str]]:
    for name in source.names:
        origin = (
            f"{name} {inputs.digests[name]} {layout.key_column}"
            if source.path
            else source.model_dump_json(include=_ORIGIN)
        )
        yield name, hashlib.sha256(origin.encode()).hexdigest()


def _records(source: Source, name: str, layout: Layout, inputs: Inputs) -> formats.Records:
    if source.hub:
        if Path(name).exists():  # `datasets` would read that, and the api's files are not a user's
            raise Refusal(
                f"hub: {name} is also a folder where the server runs; name its files as path"
            )
        return libraries.read_hub(name, source.config, source.split, source.revision)
    if source.reasoning_gym:
        return libraries.generate(name, source.size, source.seed, source.options)
    return formats.read_file(name, inputs.path(name), layout.key_column)


def _refuse_overlap(job: Job) -> None:
    """reasoning-gym makes row i from the seed plus i, so nearby seeds give the same rows."""
    for own, other in product(job.data if job.trains else (), job.sources[len(job.data) :]):
        same = (own.reasoning_gym, own.options) == (other.reasoning_gym, other.options)
        if own.reasoning_gym and same and -other.size < other.seed - own.seed < own.size:
            raise Refusal(
                f"eval: {own.reasoning_gym} would repeat training rows; use eval.holdout, or "
                f"give it a seed of at least {own.seed + own.size}"
            )
