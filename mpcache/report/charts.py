"""The page's charts, as data URLs of SVG. No user's text is drawn, so none needs a font or escaping."""

import base64
import io
import math
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from itertools import cycle
from typing import Any, Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from mpcache.heads import HEADS
from mpcache.metrics.abstention import abstention_curve
from mpcache.metrics.scores import Scored, calibration_error
from mpcache.report.rows import ResultRow
from mpcache.runtime.display import HEADLINES, PLAIN_NUMBERS, TITLES
from mpcache.specs import Json

STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mpcache",
    "font.family": "sans-serif",
    "font.size": 9,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
}
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREY = "#9ca3af"
OKABE_ITO = [ORANGE, BLUE, "#009e73", "#d55e00", "#cc79a7", "#56b4e9"]  # colour-blind readers tell them apart
PALETTE = ["#6b7280", *OKABE_ITO, "#332288", "#999933", "#882255", "#000000"]
HEAD_COLOURS = dict(zip(HEADS, cycle(PALETTE)))
MARKERS = "os^DvP"
DASHES = ("-", "--", ":", "-.")
MOST_POINTS = 2000

Options = ParamSpec("Options")


def chart(draw: Callable[Concatenate[Any, Options], None]) -> Callable[Options, str]:
    @wraps(draw)
    def drawn(*arguments: Options.args, **options: Options.kwargs) -> str:
        file = io.BytesIO()
        with matplotlib.style.context(["default", STYLE]):
            figure = Figure(figsize=(5.6, 3.4))
            draw(figure.add_axes((0.155, 0.14, 0.58, 0.8)), *arguments, **options)
            figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"

    return drawn


@chart
def metric_against_seconds(axes: Any, results: Json, by_latency: bool = False) -> None:
    split = results["split"]
    metric = HEADLINES[results["task"]]
    rows = results["results"]
    caches = list(dict.fromkeys(row["cache"] for row in rows))
    colours = _colours(map(_short_name, rows))
    for row in (row for row in rows if split in row["metrics"]):
        seconds = max(row["latency_ms" if by_latency else "seconds"] or 0, 0.01)
        colour = colours[_short_name(row)]
        marker = MARKERS[caches.index(row["cache"]) % len(MARKERS)]
        axes.plot(seconds, row["metrics"][split][metric], marker, color=colour, label=_short_name(row))
        if row["interval"]:
            axes.plot([seconds] * 2, row["interval"], color=colour, linewidth=1)
    _label_caches(axes, len(caches), MARKERS)
    axes.set(
        xscale="log",
        xlabel="ms an image, in PyTorch" if by_latency else "seconds to train",
        ylabel=f"{split} {TITLES[metric]}",
    )
    low, high = axes.get_xlim()
    axes.set_xlim(low / 1.5, high * 1.5)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    _format_metric(axes, metric)
    _legend(axes)


@chart
def training_losses(axes: Any, rows: Sequence[ResultRow]) -> None:
    caches = list(dict.fromkeys(row.cache for row in rows))
    names = [_short_name(vars(row.run)) for row in rows]
    for row, name in zip(rows, names, strict=True):
        if history := row.run.record.history:
            dashes = DASHES[caches.index(row.cache) % len(DASHES)]
            _curve(axes, history, "loss", color=_colours(names)[name], linestyle=dashes, label=name)
    _label_caches(axes, len(caches), DASHES)
    axes.set(ylabel="training loss")
    _legend(axes)


@chart
def validation_curve(axes: Any, history: list[Json], metric: str) -> None:
    _curve(axes, history, f"val_{metric}", color=BLUE)
    axes.set(ylabel=f"val {TITLES[metric]}")
    _format_metric(axes, metric)


@chart
def against_shots(axes: Any, rows: list[Json]) -> None:
    split = list(rows[0]["metrics"])[-1]
    shots = [row["shots"] for row in rows]
    axes.plot(shots, [row["metrics"][split]["top1"] for row in rows], color=BLUE)
    for row in rows:
        values = [trial["metrics"][split]["top1"] for trial in row["seeds"]]
        axes.plot([row["shots"]] * len(values), values, ".", color=BLUE, alpha=0.6)
    axes.set(xscale="log", xlabel="training images of each class", ylabel=f"{split} top-1")
    axes.set_xticks(shots, map(str, shots))
    axes.minorticks_off()
    _format_metric(axes, "top1")


@chart
def reliability(axes: Any, scored: Scored) -> None:
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1)
    for (stage, bins), colour in zip(scored.reliability().items(), (ORANGE, BLUE), strict=True):
        counts, confidence, accuracy = bins.T
        label = f"{stage}: {calibration_error(bins):.1%}"
        axes.plot(confidence, accuracy, color=colour, linewidth=1, label=label)
        axes.scatter(confidence, accuracy, 6 + 250 * counts / counts.sum(), colour, clip_on=False, zorder=3)
    titles = ("confidence", "accuracy") if scored.task.has_one_label else ("probability", "share present")
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=titles[0], ylabel=titles[1])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes, title="calibration error")


@chart
def accuracy_against_coverage(axes: Any, splits: dict[str, Scored]) -> None:
    for (name, scored), colour in zip(reversed(splits.items()), (BLUE, ORANGE), strict=False):
        _, coverage, accuracy = abstention_curve(scored.answers)
        step = math.ceil(len(coverage) / MOST_POINTS)
        marker = "." if len(coverage) < 40 else None
        axes.plot(coverage[::step], accuracy[::step], color=colour, linewidth=1.2, marker=marker, label=name)
    axes.set(xlim=(0, 1.01), xlabel="share answered, the most confident first", ylabel="accuracy on those")
    axes.set_ylim(top=min(1.005, axes.get_ylim()[1]))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(axes)


@chart
def predicted_against_true(axes: Any, scored: Scored, column: int) -> None:
    step = math.ceil(len(scored.targets) / MOST_POINTS)
    true = scored.targets[::step, column]
    predicted = scored.outcomes[::step, column]
    axes.plot([true.min(), true.max()], [true.min(), true.max()], color=GREY, linewidth=1)
    axes.plot(true, predicted, ".", color=BLUE, alpha=0.5)
    axes.set(xlabel="true", ylabel="predicted")
    axes.locator_params(nbins=5)
    axes.ticklabel_format(scilimits=(-2, 4))


@chart
def points(axes: Any, places: np.ndarray, colours: np.ndarray) -> None:
    axes.set_position((0.02, 0.02, 0.96, 0.96))
    axes.scatter(*places.T, 12, colours, linewidths=0)
    axes.set_axis_off()


@chart
def pruning_mask(axes: Any, mask: list[list[int]]) -> None:
    axes.grid(False)
    rows, columns = (np.arange(count + 1) + 0.5 for count in np.shape(mask))
    edges = "white" if len(mask) <= 64 else "none"
    axes.pcolormesh(columns, rows, mask, cmap="Blues", vmin=-0.1, vmax=1.3, edgecolors=edges)
    axes.set(xlabel="segment", ylabel="visual prompt", ylim=(rows[-1], rows[0]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _curve(axes: Any, history: list[Json], name: str, **style: Any) -> None:
    epochs = [entry["epoch"] for entry in history if name in entry]
    values = [entry[name] for entry in history if name in entry]
    axes.plot(epochs, values, marker="." if len(values) < 40 else None, linewidth=1.2, **style)
    axes.set(xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _short_name(model: Json) -> str:
    """A name that fits in a legend."""
    if model["head"] == "blend":
        return "blend"
    if model["tuning"]:
        return f"{model['tuning']}, from {model['from_block']}" if model["from_block"] else model["tuning"]
    if len(model["blocks"]) > 1:
        return f"{model['head']}, joined"
    return f"{model['head']} on {model['blocks'][0]}" if model["blocks"] else model["head"]


def _colours(names: Iterable[str]) -> dict[str, str]:
    """A head has the same colour in every report. Other models get the colours that are left."""
    distinct = list(dict.fromkeys(names))
    fixed = {name: HEAD_COLOURS[name] for name in distinct if name in HEADS}
    free = [colour for colour in PALETTE if colour not in fixed.values()] or PALETTE
    return fixed | dict(zip((name for name in distinct if name not in fixed), cycle(free)))


def _format_metric(axes: Any, metric: str) -> None:
    if metric not in PLAIN_NUMBERS:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _label_caches(axes: Any, count: int, styles: Sequence[str]) -> None:
    if count > 1:
        for number, style in zip(range(1, count + 1), cycle(styles)):
            axes.plot([], [], style, color=GREY, label=f"cache {number}")


def _legend(axes: Any, title: str | None = None) -> None:
    first: dict[str, Any] = {}
    for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
        first.setdefault(label, handle)
    axes.legend(first.values(), first.keys(), loc="upper left", bbox_to_anchor=(1.02, 1), title=title)
