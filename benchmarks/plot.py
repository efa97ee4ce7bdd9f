"""Draws what `benchmarks.steps` printed.

python -m benchmarks.plot ROWS.jsonl docs/steps.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

_SIDES = {"llm-rl": ("llm-rl", "#2f5fd8", -0.19), "trl": ("TRL", "#8a919c", 0.19)}


def main() -> None:
    source, target = sys.argv[1:]
    rows = [row for row in map(json.loads, Path(source).read_text().splitlines()) if "trl" in row]
    figure = Figure(figsize=(7.5, 1.2 + 0.6 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for side, (label, colour, shift) in _SIDES.items():
        places = [number + shift for number in range(len(rows))]
        step, sampling = ([row[side][key] / row["trl"]["step"] for row in rows] for key in ("step", "sampling"))
        bars = axes.barh(places, step, 0.36, color=colour, label=label)
        axes.barh(places, sampling, 0.36, color="white", alpha=0.45)
        axes.bar_label(bars, [f" {row[side]['step']:.0f} s" for row in rows])
    axes.set_yticks(
        range(len(rows)), [f"{row['row']}: {row['trl']['step'] / row['llm-rl']['step']:.1f}x" for row in rows]
    )
    axes.set(title="A whole step on two CPU cores", xlabel="Time, as a share of TRL's. The paler part is sampling.")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(target, dpi=110)


if __name__ == "__main__":
    main()
