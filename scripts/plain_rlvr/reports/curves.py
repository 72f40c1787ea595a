"""Plot metrics.jsonl as a grid with one panel per metric: the mean over seeds, in a band that shows their range."""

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

from plain_rlvr.console import require, user_error, warn
from plain_rlvr.storage.run_config import read_config, variant
from plain_rlvr.storage.run_folder import read_log

_Curves = dict[str, dict[int, float]]  # one run's value of each metric at each step

_USUAL = "train/accuracy train/response_length policy/entropy policy/clip_fraction critic/explained_variance"
_EVALUATION = re.compile(r"(eval/.+)/avg@\d+")


def plot(runs: Sequence[Path], out: Path, keys: Sequence[str] = ()) -> None:
    """Draw `runs` into `out`. The panels are `keys`, by default each evaluation set's avg@k and the usual metrics."""
    variants = _read_variants(list(dict.fromkeys(runs)))
    present = sorted(set().union(*sum(variants.values(), [])))
    for key in keys:
        require(key in present, f"no run has --metric {key}; there are {', '.join(present)}")
    if not keys:
        keys = [key for key in present if _EVALUATION.fullmatch(key)]
        keys += [key for key in _USUAL.split() if key in present]
    require(keys, f"there is nothing to draw in {', '.join(variants)} yet; wait for the first step to end")

    with matplotlib.rc_context({"text.parse_math": False}):  # names of runs and data sets may contain $
        figure = _draw_grid(variants, list(dict.fromkeys(keys)))
        is_picture = out.suffix[1:].lower() in figure.canvas.get_supported_filetypes()
        require(is_picture, f"--out {out} does not name a picture; end it in .png, .svg or .pdf")
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(out, dpi=150)
        except OSError as error:
            raise user_error(f"cannot write {out} ({error.strerror}); choose another --out") from None


def _read_variants(runs: list[Path]) -> dict[str, list[_Curves]]:
    """Group the runs that differ only in their seed, under each group's label in the legend."""
    groups: dict[str, list[Path]] = {}
    for run in runs:
        try:
            traits = json.dumps(variant(read_config(run)), sort_keys=True)
        except SystemExit:  # a run without a readable config.json stands alone
            traits = str(run)
        groups.setdefault(traits, []).append(run)
    names_differ = len({run.resolve().name for run in runs}) == len(runs)
    variants = {}
    for seeds in groups.values():
        label = seeds[0].resolve().name if names_differ else str(seeds[0])
        if len(seeds) > 1:
            label += f" and {len(seeds) - 1} more: mean and range"
        variants[label] = [_read_curves(run / "metrics.jsonl") for run in seeds]
    return variants


def _read_curves(path: Path) -> _Curves:
    require(path.is_file(), f"{path} does not exist; pass the folder that a training script had as --out")
    line_count = path.read_bytes().count(b"\n")  # counted first, since a live run may add a line
    rows = read_log(path)
    if len(rows) < line_count:
        warn(f"ignoring {line_count - len(rows)} of the lines of {path}, which cannot be read")
    curves: _Curves = {}
    for row in rows:
        for key, value in row.items():
            if key != "step" and isinstance(value, int | float) and math.isfinite(value):
                curves.setdefault(key, {})[row["step"]] = value
    return curves


def _draw_grid(variants: dict[str, list[_Curves]], keys: list[str]) -> Figure:
    """Draw up to three panels in a row. A bare `Figure` needs no display and leaves pyplot's state alone."""
    rows = math.ceil(len(keys) / 3)
    figure = Figure(figsize=(11, 0.8 + 2.6 * rows), layout="constrained")
    palette = matplotlib.color_sequences["tab10" if len(variants) <= 10 else "tab20"]
    for place, key in enumerate(keys, start=1):
        axes = figure.add_subplot(rows, math.ceil(len(keys) / rows), place)
        for index, seeds in enumerate(variants.values()):
            _draw_curve(axes, seeds, key, palette[index % len(palette)])
        axes.set(title=key, xlabel="step")
        axes.locator_params("x", integer=True, min_n_ticks=1)
    figure.legend(axes.lines, list(variants), loc="outside lower center", ncols=3)
    return figure


def _draw_curve(axes: Axes, seeds: list[_Curves], key: str, color: Any) -> None:
    """Draw the steps that all seeds with `key` have logged. One seed's evaluations get their standard errors."""
    logged = [seed for seed in seeds if key in seed] or [{key: {}}]
    steps = sorted(set.intersection(*(set(seed[key]) for seed in logged)))
    values = np.array([[seed[key][step] for step in steps] for seed in logged])  # [seeds, steps]
    evaluation = _EVALUATION.fullmatch(key)
    axes.plot(steps, values.mean(0), color=color, marker="o" if evaluation or len(steps) == 1 else "")
    if len(logged) > 1:
        axes.fill_between(steps, values.min(0), values.max(0), color=color, alpha=0.2)
    elif evaluation:
        stderr = logged[0].get(f"{evaluation[1]}/stderr", {})
        errors = [stderr.get(step, 0) for step in steps]
        axes.errorbar(steps, values[0], errors, fmt="none", color=color)
