"""An evaluation's results, and how a terminal shows them."""

from collections.abc import Iterator
from dataclasses import dataclass

from llm_rl.evaluation.comparisons import UNCLEAR
from llm_rl.records import Row
from llm_rl.text import printable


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
            yield f"{data} (reward: {rewards}, {drawn})"
            yield from _table(rows)
            comparisons = [row for row in self.comparisons if row["data"] == data]
            if comparisons:
                yield ""
                yield f"Paired differences in points, with {comparisons[0]['confidence'] * 100:.4g}% intervals:"
            for row in comparisons:
                yield f"  {row['target']} against {row['baseline']}: {describe_difference(row)}"
            yield ""
        yield from self.notes


def describe_difference(row: Row) -> str:
    if row["difference"] is None:
        return "they share no problem"
    low, high = (100 * end for end in row["interval"])
    verdict = "these problems cannot tell them apart" if row["verdict"] == UNCLEAR else row["verdict"]
    return f"{100 * row['difference']:+.1f} ({low:+.1f} to {high:+.1f}), {verdict}"


def _table(rows: list[Row]) -> Iterator[str]:
    others = [key for key in rows[0] if key == "majority" or (key.startswith("pass@") and key != "pass@1")]
    table = [["target", "problems", "pass@1", "95% interval", *others, "tokens", "cut off"]]
    for row in rows:
        score = f"{row['pass@1']:.1%}", "{:.1%} to {:.1%}".format(*row["interval"])
        length = f"{row['mean_length']:.0f}", f"{row['truncated']:.0%}"
        table.append([row["target"], str(row["problems"]), *score, *(f"{row[key]:.1%}" for key in others), *length])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *cells in table:
        yield "  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
