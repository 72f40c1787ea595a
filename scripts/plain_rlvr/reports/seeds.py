"""Variants over seeds: means with their 95% t intervals, and differences paired by seed. No run is dropped silently."""

import math
import re
import shlex
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plain_rlvr import flag_table
from plain_rlvr.console import flag, require, warn
from plain_rlvr.storage import run_config
from plain_rlvr.storage.run_config import launches, read_config, unlike_evaluations, variant, varying
from plain_rlvr.storage.run_folder import read_log


@dataclass
class _Run:
    path: Path
    config: dict[str, Any]
    step: int
    metrics: dict[str, float]  # those of that step


def t_95(degrees: int) -> float:
    """The 97.5th percentile of Student's t. With t = √degrees · tan θ, the density of θ goes as cos θ^(degrees − 1)."""
    angles = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))


def estimate(values: Sequence[float], form: str = ".1f", sign: str = "") -> str:
    """The mean ± half the width of its 95% interval. One value says nothing about the spread."""
    mean = format(statistics.fmean(values), sign + form)
    if len(values) == 1:
        return f"{mean} (one seed)"
    return f"{mean} ± {t_95(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values)):{form}}"


def difference(own: dict[int, float], baseline: dict[int, float], form: str = ".1f") -> str:
    """The same for the differences at the seeds that both have. It names those, unless they are all."""
    seeds = sorted(own.keys() & baseline.keys())
    if not seeds:
        return "no seed in common"
    paired = estimate([own[seed] - baseline[seed] for seed in seeds], form, sign="+")
    return paired if own.keys() == baseline.keys() else f"{paired}, paired only on {', '.join(map(str, seeds))}"


def compare(paths: Sequence[Path], metrics: Sequence[str] = (), step: int | None = None) -> str:
    """A Markdown table for each metric, by default each evaluation set's avg@k. The first run's variant is the base."""
    runs = [_read(path, step) for path in {path.resolve(): path for path in paths}.values()]
    if files := varying(run.config.get("project", {}) | run.config["versions"] for run in runs):
        warn(f"the project or a library differs between the runs, in {', '.join(files[:5])}{' …' * (len(files) > 5)}")
    variants = _variants(runs)
    present = sorted({name for run in runs for name in run.metrics})
    require(present, "no run has reached the step to compare; wait, or name an earlier one with --step")
    metrics = metrics or [name for name in present if name.endswith("/avg@k")]
    require(metrics, "no run was evaluated at that step; choose another --step, or name a --metric")
    for metric in metrics:
        require(metric in present, f"no run has --metric {metric} at that step; there are {', '.join(present)}")
        if metric.startswith("eval/"):
            _require_evaluated_alike([run for run in runs if metric in run.metrics])
    return "\n\n".join(_table(variants, metric) for metric in metrics)


def _read(path: Path, step: int | None) -> _Run:
    config = read_config(path)
    step = config["settings"]["steps"] if step is None else step
    rows = {row.pop("step"): row for row in read_log(path / "metrics.jsonl")}
    if "source" not in config:
        warn(f"{path} has no record of its source, so an edit to its script goes unnoticed")
    metrics = {name: x for name, x in rows.get(step, {}).items() if isinstance(x, int | float) and math.isfinite(x)}
    # avg@2 and avg@32 estimate the same accuracy, so they go into one table.
    return _Run(path, config, step, metrics | {re.sub(r"/avg@\d+$", "/avg@k", name): x for name, x in metrics.items()})


def _require_evaluated_alike(runs: list[_Run]) -> None:
    """Refuse scores that were measured differently. Any launch may have made the evaluation of an earlier step."""
    configs = []
    for run in runs:
        configs += [run.config] if run.step == run.config["settings"]["steps"] else launches(run.config)
    if differences := unlike_evaluations(configs):
        words = _flags_to_evaluate_alike(runs)
        commands = [["python", "scripts/evaluate.py", "--model", str(run.path), *words] for run in runs]
        lines = [shlex.join([*x, "--out", f"{run.path}/evaluation"]) for x, run in zip(commands, runs, strict=True)]
        advice = "Their scores do not compare, so evaluate their newest steps alike:\n  " + "\n  ".join(lines)
        require(False, f"the runs were not evaluated alike: they differ in {', '.join(differences)}. {advice}")


def _flags_to_evaluate_alike(runs: list[_Run]) -> list[str]:
    """Give evaluate.py the first run's data and reward, and its value of each flag in which the runs differ."""
    first, settings = runs[0], [run.config["settings"] for run in runs]
    words = ["--data", *run_config.evaluation_sources(first.path, first.config)]
    words += ["--reward", run_config.reward_as_it_ran(first.path, first.config)]
    for name in varying(settings):
        if flag_table.row(name).moves_evaluation and name not in ("eval_data", "reward"):
            value = next(own[name] for own in settings if own.get(name) is not None)  # None would mean each run's own
            words += [flag(name)] if isinstance(value, bool) else [flag(name.removeprefix("eval_")), str(value)]
    return words


def _variants(runs: list[_Run]) -> dict[str, dict[int, _Run]]:
    """Each variant's name, and its run at each seed."""
    traits: list[dict[str, Any]] = []
    groups: dict[int, dict[int, _Run]] = {}
    for run in runs:
        own, seed = variant(run.config), run.config["settings"]["seed"]
        if own not in traits:
            traits.append(own)
        first = groups.setdefault(traits.index(own), {}).setdefault(seed, run)
        require(first is run, f"{first.path} and {run.path} are both seed {seed} of one variant; leave one out")
    shown = varying(traits) or ["the script"]
    names = [", ".join(f"{name} {_value(own[name])}" for name in shown if name in own) for own in traits]
    if len(set(names)) < len(names):  # they differ in something that only some of them record
        names = [f"{name} as in {next(iter(groups[index].values())).path}" for index, name in enumerate(names)]
    return dict(zip(names, groups.values(), strict=True))


def _value(value: Any) -> str:
    return value if isinstance(value, str) and re.fullmatch(r"[\w./-]+", value) else repr(value)


def _table(variants: dict[str, dict[int, _Run]], metric: str) -> str:
    scale, form, unit = (100, ".1f", " (%)") if re.search(r"@(\d+|k)$|/accuracy$", metric) else (1, ".4g", "")
    lines = [f"| Variant | Seeds | {_code(metric)}{unit} | Difference |", "|---|---|--:|--:|"]
    baseline = None
    for name, runs in variants.items():
        own = {seed: scale * runs[seed].metrics[metric] for seed in sorted(runs) if metric in runs[seed].metrics}
        for seed, run in runs.items():  # a mean without the seeds that crashed would be biased
            lack = f"{run.path} has no {metric} at step {run.step}, unlike the other seeds of its variant"
            require(seed in own or not own, f"{lack}; choose a --step that all have reached, or leave it out")
        baseline = own if baseline is None else baseline
        mean = estimate(list(own.values()), form) if own else "no result"
        failed = metric.rpartition("/")[0] + "/failed"
        if own and "@" in metric and any(failed in run.metrics for run in runs.values()):
            mean += f", the reward failed on {statistics.fmean(x.metrics.get(failed, 0) for x in runs.values()):.1%}"
        change = "" if own is baseline else difference(own, baseline, form)
        lines.append(f"| {_code(name)} | {', '.join(map(str, own))} | {mean} | {change} |")
    return "\n".join(lines)


def _code(text: str) -> str:
    """Text as a code span that stays within its cell."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return fence + space + " ".join(text.splitlines()).replace("|", "\\|") + space + fence
