#!/usr/bin/env python3
"""chart.py TIMES.json: prints an SVG bar chart of the ratios in a file that `peers.py --json` saved.

The scale is logarithmic and bars start at 1, so a loss is as long as the same win, and points the other way.
"""

import json
import math
import statistics
import sys
from html import escape
from pathlib import Path

from peers import GROUPS

WIDTH, LEFT, RIGHT, ROW = 720, 300, 670, 20
# Mid-tones, which have a contrast of about 4 to 1 with both white and near-black.
INK, WIN, LOSS = "#777e87", "#2f81d6", "#d2601a"


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(words)}</text>'


def chart(groups: dict[str, dict[str, float]]) -> str:
    """Draws each group's ratios, by the titles of their jobs."""
    powers = [math.log2(ratio) for ratios in groups.values() for ratio in ratios.values()]
    low, high = math.floor(min(-1, *powers)), math.ceil(max(1, *powers))

    def x(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - low) / (high - low)

    title = "Speed of weir, as a multiple of the faster of Polars and DuckDB"
    marks, y = [text(8, ROW, title, 'font-size="14" font-weight="bold"')], ROW
    for group, ratios in groups.items():
        y += ROW + 8
        name = "Design workloads" if group == "design" else GROUPS[group]
        mean = statistics.geometric_mean(ratios.values())
        marks.append(text(8, y, f"{name}: geometric mean {mean:.2f}", 'font-weight="bold"'))
        for job, ratio in ratios.items():
            y += ROW
            start, end = sorted((x(1), x(ratio)))
            colour, at, anchor = (WIN, end + 5, "start") if ratio >= 1 else (LOSS, start - 5, "end")
            marks += [
                text(20, y, job.replace("`", "")),
                f'<rect x="{start:.1f}" y="{y - 11}" width="{end - start:.1f}" height="14" fill="{colour}"/>',
                text(at, y, f"{ratio:.2f}", f'text-anchor="{anchor}" fill="{colour}"'),
            ]
    for tick in (2.0**power for power in range(low, high + 1)):
        line = f'<path d="M{x(tick):.1f} {2 * ROW + 12}V{y + 10}" stroke="{INK}" opacity="{1 if tick == 1 else 0.2}"/>'
        marks += [line, text(x(tick), y + 24, f"{tick:g}×", 'text-anchor="middle"')]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {y + 34}" role="img" '
        f'font-family="system-ui, sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join([head, f"<title>{title}</title>", *marks, "</svg>"])


def main(file: str) -> None:
    groups: dict[str, dict[str, float]] = {}
    for timing in json.loads(Path(file).read_text()):
        if timing["ratio"]:
            groups.setdefault(timing["group"], {})[timing["title"]] = timing["ratio"]
    if not groups:
        sys.exit(f"{file} has no job with peers")
    print(chart(groups))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
