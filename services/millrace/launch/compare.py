"""`millrace compare`."""

import re
from collections.abc import Sequence
from pathlib import Path

from millrace.errors import Refusal
from millrace.report.comparison import Window, compare_folders
from millrace.report.page import Report
from millrace_client.terminal import say

_FORMS = {".html": Report.html, ".md": Report.markdown, ".csv": Report.csv}


def write_comparison(
    folders: Sequence[Path], outputs: Sequence[Path], plots: Path | None, window: str | None = None
) -> None:
    """Each output's suffix says what it gets. The table is also printed."""
    for output in (output for output in outputs if output.suffix.lower() not in _FORMS):
        raise Refusal(f"--output {output}: the name must end in one of {', '.join(_FORMS)}")
    report = Report(compare_folders(folders, _window(window) if window else None))
    try:
        for output in outputs:
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text(_FORMS[output.suffix.lower()](report), encoding="utf-8")
        if plots:
            report.write_plots(plots)
    except OSError as error:
        raise Refusal(f"cannot write {error.filename or 'the report'}: {error.strerror}") from None
    say(report.plain())
    say(f"The report is in {outputs[0]}")


def _window(text: str) -> Window:
    parts = re.fullmatch(r"(\d{1,10})-(\d{1,10})", text)
    if not parts or not 1 <= int(parts[1]) <= int(parts[2]):
        raise Refusal(f"--window {text}: write the first and the last step, from 1, as in 5-39")
    return Window(int(parts[1]), int(parts[2]))
