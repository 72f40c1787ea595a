"""Plot the training curves that the papers report. The picture shows what metrics.jsonl holds, however sparse."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from plain_rlvr.console import user_error, warn
from plain_rlvr.storage.run_config import read_config, variant

_Row = dict[str, Any]
_Runs = dict[str, list[list[_Row]]]  # legend label -> the metrics of each seed

_ACCURACY = "train/accuracy"
_CLIP_FRACTION = "policy/clip_fraction"
_EXPLAINED_VARIANCE = "critic/explained_variance"
_TITLES = {
    _ACCURACY: "Accuracy",
    "train/response_length": "Response length (tokens)",
    "policy/entropy": "Entropy (nats per token)",
    _CLIP_FRACTION: "Clip fraction",
    _EXPLAINED_VARIANCE: "Critic's explained variance",
}
_EVALUATION_KEY = re.compile(r"eval/.+/avg@\d+")
_MARKERS = "osD^vPX"
_KEY_COLOR = "0.3"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # run and data set names may contain $
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.frameon": False,
}


def plot(runs: Sequence[Path], out: Path, keys: Sequence[str] = ()) -> None:
    """Draw these runs into `out`, whose suffix gives the format. Without `keys`, the panels are the usual ones."""
    runs = list(dict.fromkeys(runs))
    by_experiment: dict[str, list[tuple[str, list[_Row]]]] = {}
    for name, run in zip(_names(runs), runs, strict=True):
        by_experiment.setdefault(_experiment(run), []).append((name, _read_metrics(run)))
    metrics: _Runs = {}
    for seeds in by_experiment.values():
        name = seeds[0][0] if len(seeds) == 1 else f"{seeds[0][0]} and {len(seeds) - 1} more: mean and range"
        metrics[name] = [rows for _, rows in seeds]
    with matplotlib.rc_context(_STYLE):
        figure = _draw(metrics, list(dict.fromkeys(keys)))
        if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise user_error(f"--out {out} does not name a picture; end it in .png, .svg or .pdf")
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(out, dpi=150)
        except OSError as error:
            raise user_error(f"cannot write {out} ({error.strerror}); choose another --out") from None


def _experiment(run: Path) -> str:
    """A key that is equal for runs that differ only in their seed."""
    with contextlib.suppress(SystemExit):
        return json.dumps(variant(read_config(run)), sort_keys=True)
    return str(run)


def _names(runs: Sequence[Path]) -> list[str]:
    """Name runs by their folders, or by their paths if that would not tell them apart."""
    names = [run.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [str(run) for run in runs]


def _read_metrics(run: Path) -> list[_Row]:
    """Read a run's rows. The last line may be incomplete, as the run may be writing it or may have been killed."""
    path = run / "metrics.jsonl"
    if not path.is_file():
        raise user_error(f"{path} does not exist; pass the folder that a training script had as --out")
    lines = path.read_bytes().rstrip().splitlines()
    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and _is_number(row.get("step")):
            rows.append(row)
        elif line.strip() and number < len(lines):
            warn(f"line {number} of {path} cannot be read, and is ignored")
    return rows


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _series(seeds: list[list[_Row]], key: str) -> tuple[list[int], np.ndarray]:
    """The steps at which all seeds that log `key` have a value, and those values [seed, step]."""
    logged = [{row["step"]: row[key] for row in rows if _is_number(row.get(key))} for rows in seeds]
    logged = [values for values in logged if values] or [{}]
    steps = [step for step in logged[0] if all(step in values for values in logged)]
    return steps, np.array([[values[step] for step in steps] for values in logged], dtype=float)


def _keys_with_data(runs: _Runs) -> set[str]:
    rows = (row for seeds in runs.values() for row in itertools.chain(*seeds))
    return {key for row in rows for key, value in row.items() if _is_number(value)}


def _draw(runs: _Runs, keys: list[str]) -> Figure:
    """Lay out the panels and fill them. A bare `Figure` needs no display and leaves pyplot's state alone."""
    present = _keys_with_data(runs)
    if absent := [key for key in keys if key not in present]:
        raise user_error(f"no run has --metric {absent[0]}; there are {', '.join(sorted(present - {'step'}))}")
    evaluations = [] if keys else sorted(key for key in present if _EVALUATION_KEY.fullmatch(key))
    keys = keys or [key for key in _TITLES if key in present or (key == _ACCURACY and evaluations)]
    if not keys:
        raise user_error(f"there is nothing to draw in {', '.join(runs)} yet; wait for the first step to end")

    figure, panels = _lay_out(keys)
    palette = matplotlib.color_sequences["tab10" if len(runs) <= 10 else "tab20"]
    colors = dict(zip(runs, itertools.cycle(palette), strict=False))
    markers = dict(zip(evaluations, itertools.cycle(_MARKERS), strict=False))
    for name, seeds in runs.items():
        for key, axes in panels.items():
            _draw_curve(axes, seeds, key, colors[name])
        for key, marker in markers.items():
            _draw_evaluations(panels[_ACCURACY], seeds, key, colors[name], marker)
    for key, axes in panels.items():
        _label(axes, key)

    if evaluations:
        entries = {"training": Line2D([], [], color=_KEY_COLOR)} if _ACCURACY in present else {}
        for key, marker in markers.items():
            label = " ".join(key.removeprefix("eval/").rsplit("/", 1))
            entries[label] = Line2D([], [], color=_KEY_COLOR, marker=marker, markerfacecolor="white", linestyle=":")
        panels[_ACCURACY].legend(list(entries.values()), list(entries))
    lines = [Line2D([], [], color=color, linewidth=2.5) for color in colors.values()]
    figure.legend(lines, list(runs), loc="outside lower center", ncols=min(len(runs), 3))
    return figure


def _lay_out(keys: list[str]) -> tuple[Figure, dict[str, Axes]]:
    """Up to three panels make a row. Of five, the first takes two rows."""
    if len(keys) <= 3:
        grid = [keys]
    elif len(keys) == 4:
        grid = [keys[:2], keys[2:]]
    elif len(keys) == 5:
        grid = [[keys[0], keys[1], keys[2]], [keys[0], keys[3], keys[4]]]
    else:
        grid = [[*keys, ".", "."][start : start + 3] for start in range(0, len(keys), 3)]  # a dot is an empty place
    figure = Figure(figsize=(max(3.6 * len(grid[0]), 9), 0.8 + 2.4 * len(grid)), layout="constrained")
    widths = [1.4, 1, 1] if len(keys) == 5 else None
    mosaic: Any = grid  # matplotlib's annotation rejects a list of lists
    return figure, figure.subplot_mosaic(mosaic, sharex=True, width_ratios=widths)


def _draw_curve(axes: Axes, seeds: list[list[_Row]], key: str, color: Any) -> None:
    steps, values = _series(seeds, key)
    if reach := len(steps) // 30:
        if len(values) == 1:
            axes.plot(steps, values[0], color=color, linewidth=0.8, alpha=0.25)
        values = np.array([_running_mean(own, reach) for own in values])
    if len(values) > 1:
        axes.fill_between(steps, values.min(0), values.max(0), color=color, alpha=0.2, linewidth=0)
    axes.plot(steps, values.mean(0), color=color, linewidth=1.6, marker="." if len(steps) == 1 else "")


def _running_mean(values: np.ndarray, reach: int) -> list[float]:
    """Average each value with up to `reach` neighbours on either side. The window is centred, so it adds no lag."""
    return [float(np.mean(values[max(index - reach, 0) : index + reach + 1])) for index in range(len(values))]


def _draw_evaluations(axes: Axes, seeds: list[list[_Row]], key: str, color: Any, marker: str) -> None:
    """The bars are one run's standard error, or the range of several."""
    steps, values = _series(seeds, key)
    mean, errors = values.mean(0), {row["step"]: row.get(key.rpartition("/")[0] + "/stderr") for row in seeds[0]}
    spread = np.abs([mean - values.min(0), values.max(0) - mean])
    axes.errorbar(
        steps,
        mean,
        yerr=spread if len(values) > 1 else [errors.get(step) or 0.0 for step in steps],
        color=color,
        marker=marker,
        markersize=4.5,
        markerfacecolor="white",
        linestyle=":",
        linewidth=1,
        zorder=3,
    )


def _label(axes: Axes, key: str) -> None:
    axes.set_title(_TITLES.get(key, key))
    axes.set_xlabel("step")
    axes.tick_params(labelbottom=True)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    low, high = axes.get_ylim()
    if key in (_ACCURACY, _CLIP_FRACTION):
        axes.yaxis.set_major_formatter(lambda fraction, _: f"{round(100 * fraction, 6):g}%")
        axes.set_ylim(max(low, -0.03 * high), min(high, 1.03))
    if key == _EXPLAINED_VARIANCE and low < -1 and high > 0:
        # A fresh critic can start far below zero, which would flatten the part that matters.
        axes.set_ylim(-1, min(high, 1.03))
