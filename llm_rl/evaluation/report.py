"""An evaluation's results, and how a terminal shows them."""

from collections.abc import Iterator
from dataclasses import dataclass

from llm_rl.errors import printable
from llm_rl.evaluation import wording
from llm_rl.evaluation.scores import PASS_RATE
from llm_rl.records import Row

PLOT_MARK = "llm-rl eval"
"""In a plot's metadata, by which it is known as one that may be overwritten."""

_COUNTS = {"failed": "reward failed", "unscored": "no score"}


@dataclass(frozen=True)
class Evaluation:
    """It is also the JSON file's layout. docs/evaluation.md lists the keys."""

    results: list[Row]
    comparisons: list[Row]
    notes: list[str]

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


def _table(rows: list[Row]) -> Iterator[str]:
    metric = wording.common_metric(rows)
    has_several = metric == PASS_RATE and rows[0]["settings"]["samples"] > 1
    rates = [key for key in rows[0] if has_several and key != PASS_RATE and key.startswith(("pass@", "majority"))]
    counts = [key for key in ("failed", "unscored") if any(row[key] for row in rows)]
    table = [
        ["target", "problems", metric, "95% interval", *rates, "tokens", "cut off", *map(_COUNTS.__getitem__, counts)]
    ]
    for row in rows:
        cells = [
            row["target"],
            str(row["problems"]),
            wording.figure(row["score"], metric),
            wording.interval(row, metric),
        ]
        cells += [*(f"{row[key]:.1%}" for key in rates), f"{row['mean_length']:.0f}", f"{row['truncated']:.0%}"]
        table.append([*cells, *(str(row[key]) for key in counts)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        yield "  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
