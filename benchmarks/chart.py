"""The chart of a comparison: for each target, a bar from 1× to the geometric mean and a dot per case."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks.results import SuiteResult, scores

INCHES_PER_BAR = 0.17
BARS_SHARE_OF_ROW = 0.8


def draw(runs: list[SuiteResult], path: Path, label: Callable[[SuiteResult], str]) -> None:
    """`label` names a run's settings. Runs with one name on one CPU get one colour."""
    cpus = list(dict.fromkeys(run.cpu for run in runs))
    scored = [score for score in scores(runs) if score.ratios]
    labels = [label(score.run) + (f", {score.run.cpu}" if len(cpus) > 1 else "") for score in scored]
    series = list(dict.fromkeys(labels))
    titles = list(dict.fromkeys(score.target.title for score in scored))

    figure = Figure(
        figsize=(10, 1.6 + INCHES_PER_BAR * len(titles) * (len(series) + 1)), layout="constrained"
    )
    axes = figure.subplots()
    legend = {}
    for score, name in zip(scored, labels, strict=True):
        index, height = series.index(name), BARS_SHARE_OF_ROW / len(series)
        y = titles.index(score.target.title) + (index + 0.5) * height - BARS_SHARE_OF_ROW / 2
        legend[name] = axes.barh(y, score.mean - 1, height, left=1, color=f"C{index}", alpha=0.45)[0]
        axes.plot(score.ratios, [y] * len(score.ratios), ".", color=f"C{index}", markersize=4)
        axes.text(1.01, y, f"{score.mean:.2f}×", transform=axes.get_yaxis_transform(), va="center", size=8)

    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.use_sticky_edges = False
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.set_xlabel("The fastest peer's time over ours (bar: geometric mean; dot: one case)")
    axes.set_yticks(range(len(titles)), titles)
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.set_title("; ".join(cpus), parse_math=False)
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=2, frameon=False)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})
