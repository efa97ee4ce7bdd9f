"""An evaluation's results, and how a terminal shows them."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from llm_rl.errors import printable
from llm_rl.evaluation import wording
from llm_rl.evaluation.scores import PASS_RATE
from llm_rl.records import Row

PLOT_MARK = "llm-rl eval"
"""This goes in a plot's metadata, to show that a later evaluation may overwrite the file."""

_COUNT_HEADINGS = {"failed": "reward failed", "unscored": "no score"}
_UNLIMITED_WIDTH = 1 << 16  # each target stays on one line, whatever the width of the terminal


@dataclass(frozen=True)
class Evaluation:
    """What `llm_rl.evaluate` returns, and what its JSON file holds. Printing it shows the table of scores.

    docs/evaluation.md lists the keys of the rows.
    """

    results: list[Row]
    """A row for each target on each data source, with its `score`, `interval`, `settings` and `replies`."""
    comparisons: list[Row]
    """A row for each pair of targets that was compared, with its `difference` and `verdict`."""
    notes: list[str]
    """Caveats that a reader of the scores should know."""

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        for data in dict.fromkeys(row["data"] for row in self.results):
            rows = [row for row in self.results if row["data"] == data]
            settings = rows[0]["settings"]
            drawn = f"replies to each problem: {settings['samples']}, temperature: {settings['temperature']:g}"
            rewards = " or ".join(dict.fromkeys(row["main_reward"] for row in rows))
            yield f"{data} (main reward: {rewards}, {drawn})"
            yield from _table(rows)
            shown_as = {"metric": wording.common_metric(rows)}
            comparisons = [row for row in self.comparisons if row["data"] == data]
            if comparisons:
                yield ""
                unit = " in points" if shown_as["metric"] == PASS_RATE else ""
                yield f"Paired differences{unit}, with {comparisons[0]['confidence'] * 100:.4g}% intervals:"
            for row in comparisons:
                yield f"  {row['target']} against {row['baseline']}: {wording.describe_difference(row | shown_as)}"
            yield ""
        yield from self.notes


def _table(rows: list[Row]) -> list[str]:
    """Returns the lines of the table for one data source."""
    metric = wording.common_metric(rows)
    has_several_samples = metric == PASS_RATE and rows[0]["settings"]["samples"] > 1
    rates = [
        key for key in rows[0] if has_several_samples and key != PASS_RATE and key.startswith(("pass@", "majority"))
    ]
    counts = [key for key in _COUNT_HEADINGS if any(row[key] for row in rows)]
    headings = [
        "problems",
        metric,
        "95% interval",
        *rates,
        "tokens",
        "cut off",
        *(_COUNT_HEADINGS[key] for key in counts),
    ]
    table = Table("target", *(Column(heading, justify="right") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(
            Text(printable(row["target"])),  # as Text, so that brackets in a name are not read as markup
            str(row["problems"]),
            wording.figure(row["score"], metric),
            wording.interval(row, metric),
            *(f"{row[key]:.1%}" for key in rates),
            f"{row['mean_length']:.0f}",
            f"{row['truncated']:.0%}",
            *(str(row[key]) for key in counts),
        )
    text = io.StringIO()
    Console(file=text, width=_UNLIMITED_WIDTH, height=1, color_system=None, force_jupyter=False).print(table)
    return [f"  {line}" for line in text.getvalue().splitlines()]
