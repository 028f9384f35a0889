"""Writes the tables of docs/job-file.md from the job schema. `make docs` runs it."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from millrace.job.schema import Job
from millrace.job.section import Section

PAGE = Path(__file__).parents[2] / "docs/job-file.md"
MARK = "<!-- `make docs` writes what follows from the schema in services/millrace/job/. -->\n"


def page():
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(tables(Job, "", {}))


def tables(section, place, shown):
    """The section's table, and then those of the sections in it. `shown` has where each is."""
    shown[section] = place
    yield f"\n### {f'`{place}`' if place else 'The job'}\n\n"
    if section.shorthand:
        yield f"A bare string is its `{section.shorthand}`.\n\n"
    yield "| Setting | Default | Meaning |\n|---|---|---|\n"
    inner = []
    for name, field in section.model_fields.items():
        assert field.description, f"{section.__name__}.{name} needs a docstring"
        kinds = list(_kinds(field.annotation))
        named = get_origin(field.annotation) is dict
        meaning = field.description
        if choices := [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]:
            meaning += "" if named else f" One of {', '.join(f'`{c}`' for c in choices)}."
        for kind in (k for k in kinds if isinstance(k, type) and issubclass(k, Section)):
            if kind not in shown:
                shown[kind] = f"{place}.{name}".lstrip(".") + ".NAME" * named
                inner.append(kind)
            meaning += f" See [`{shown[kind]}`](#{shown[kind].replace('.', '').lower()})."
        yield f"| `{name}` | {_default(field)} | {meaning} |\n"
    for kind in inner:
        yield from tables(kind, shown[kind], shown)


def _kinds(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from _kinds(argument)


def _default(field):
    if field.is_required():
        return "required"
    if isinstance(value := field.default, Section) or value in (None, [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value).replace('e-0', 'e-')}`"


if __name__ == "__main__":
    PAGE.write_text(page())
