"""Plots scores over a run's steps, with their intervals."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from llm_rl.errors import writing_to
from llm_rl.evaluation.report import PLOT_MARK
from llm_rl.evaluation.scores import PASS_RATE
from llm_rl.evaluation.wording import common_metric
from llm_rl.records import Row


@matplotlib.rc_context({"text.parse_math": False})
def draw(results: Sequence[Row], path: Path) -> None:
    """Saves a plot with a panel for each data source. A run is a curve, and any other model is a horizontal line."""
    panels: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in results:
        panels[row["data"]][row["run"] or row["target"]].append(row)
    figure = Figure(figsize=(6.5, 3.8 * len(panels)), layout="constrained")
    for axes, (data, curves) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True):
        lines = []
        for number, rows in enumerate(curves.values()):
            colour = f"C{number}"
            if rows[0]["run"] is None:
                lines.append(axes.axhline(rows[0]["score"], color=colour, linestyle="--"))
                axes.axhspan(*rows[0]["interval"], color=colour, alpha=0.12, linewidth=0)
                continue
            steps, scores, lows, highs = zip(
                *sorted((r["step"], r["score"], *r["interval"]) for r in rows), strict=True
            )
            lines += axes.plot(steps, scores, "o-", color=colour)
            axes.fill_between(steps, lows, highs, color=colour, alpha=0.18)
        metric = common_metric([row for rows in curves.values() for row in rows])
        axes.set(title=data, xlabel="step", ylabel=f"{metric}, with its 95% interval")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if metric == PASS_RATE:
            axes.set_ylim(bottom=0)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(lines, ["/".join(Path(name).parts[-2:]) for name in curves], frameon=False)
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=150, metadata={"Creator": PLOT_MARK})
