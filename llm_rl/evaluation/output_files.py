"""Writes an evaluation's JSON report and plot. A file is overwritten only if it is empty or an evaluation wrote it."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from llm_rl.errors import InputError
from llm_rl.evaluation.report import PLOT_MARK, Evaluation
from llm_rl.runs.folder import replace_text
from llm_rl.runs.writable import check_writable

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_REPORT_START = re.compile(rb'\s*\{\s*"results":\s*\[\s*\{\s*"target":.*?"data":.*?"run":.*?"step":', re.DOTALL)


def check_outputs(report: Path | None, plot: Path | None, inputs: Iterable[Path]) -> None:
    """Raises `InputError` unless both files can be written without loss. `inputs` are the data files being read."""
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"The plot's name, {plot}, must end in one of {', '.join(_PLOT_SUFFIXES)}.")
    taken = {path.resolve() for path in inputs}
    for path in filter(None, (report, plot)):
        if path.resolve() in taken or (path.exists() and not _may_be_replaced(path)):
            raise InputError(f"Cannot write {path}, which holds something else. Name another file.")
        taken.add(path.resolve())
        check_writable(path, "Name a file in a folder that you can write to.", is_file=True)


def write_outputs(evaluation: Evaluation, report: Path | None, plot: Path | None) -> None:
    """Writes whichever of the two files has a path."""
    if report:
        replace_text(report, json.dumps(vars(evaluation), indent=1, default=str) + "\n")
    if plot:
        from llm_rl.evaluation.plot import draw  # matplotlib is slow to import

        draw(evaluation.results, plot)


def _may_be_replaced(path: Path) -> bool:
    """Returns whether the file is empty, or was written by an earlier evaluation."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1 << 12)
        if path.suffix.lower() in _PLOT_SUFFIXES:
            return not start or PLOT_MARK.encode() in start + file.read()
    return not start.strip() or bool(_REPORT_START.match(start))
