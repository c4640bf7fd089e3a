"""Draw the chart of accuracy against seconds: `python docs/make_chart.py RUN... > docs/ways-to-train.svg`."""

import sys

from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter

import mpcache
from mpcache.report.cells import model_name
from mpcache.report.charts import BLUE, GREY, ORANGE, STYLE
from mpcache.specs import Json


def kind_of(run: Json) -> tuple[str, str]:
    if not run["tuning"]:
        return "a head on the cache", GREY
    return ("tuned from the cache", BLUE) if run["mode"] == "cached" else ("tuned live", ORANGE)


def main(paths: list[str]) -> None:
    runs = sorted(map(mpcache.info, paths), key=lambda run: run["metrics"]["test"]["top1"])
    points = [(run["seconds"]["train"], run["metrics"]["test"]["top1"]) for run in runs]
    with style.context(["default", STYLE]):
        figure = Figure(figsize=(8, 4.6), layout="constrained")
        axes, height = figure.add_subplot(), 0.0
        gap = (points[-1][1] - points[0][1]) / 26
        for run, (seconds, top1) in zip(runs, points, strict=True):
            label, colour = kind_of(run)
            axes.plot(seconds, top1, "o", color=colour, label=label)
            height = max(top1, height + gap)  # a name moves up if it would cover the one below
            line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5}
            axes.annotate(
                model_name(run), (seconds, top1), (1.25 * seconds, height), va="center", arrowprops=line
            )
        axes.set(xscale="log", xlabel="seconds to train", ylabel="test top-1")
        axes.set(xlim=(None, 3 * axes.get_xlim()[1]), ylim=(None, height + gap))
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        handles = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        axes.legend(handles.values(), handles.keys(), loc="lower right")
        figure.savefig(sys.stdout.buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date")))


if __name__ == "__main__":
    main(sys.argv[1:])
