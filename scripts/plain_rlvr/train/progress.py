"""A run's metrics and samples as text for a person. A model's words cannot steer the terminal."""

import math
import os
import shlex
from datetime import timedelta
from pathlib import Path
from typing import Any

from plain_rlvr import COMMANDS
from plain_rlvr.console import say
from plain_rlvr.storage import run_folder
from plain_rlvr.storage.run_config import launches, read_config, unlike_evaluations
from plain_rlvr.storage.run_folder import read_log

_SHOWN = {
    "train/accuracy": "accuracy {:.1%}",
    "train/reward": "reward {:+.3f}",
    "train/response_length": "length {:.0f}",
    "train/turns": "turns {:.1f}",
    "train/truncated": "truncated {:.0%}",
    "rollout/stale_tokens": "stale {:.0%}",
    "policy/entropy": "entropy {:.2f}",
    "policy/grad_norm": "grad {:.3g}",
    "critic/explained_variance": "explained variance {:+.2f}",
    "throughput/sample": "{:,.0f} tokens/s per device",
    "time/step": "{:.1f} s",
}


def describe_step(step: int, steps: int, metrics: dict[str, float]) -> str:
    """A line on the training in a step, and one on each evaluation set."""
    finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
    shown = " | ".join(form.format(finite[name]) for name, form in _SHOWN.items() if name in finite)
    if "time/step" in finite and step < steps:  # a log file has no progress bar
        shown += f" | {timedelta(seconds=round(finite['time/step'] * (steps - step)))} left"
    parts = [shown] * bool(shown) + [f"eval {name}: {text}" for name, text in _evaluations(finite).items()]
    return "\n".join(f"step {step} | {part}" for part in parts)


def summary(run: Path) -> str:
    """The first and the last evaluation side by side, with a few answers from each."""
    evaluated = [row for row in read_log(run / "metrics.jsonl") if "time/eval" in row]
    samples = [row for row in read_log(run / "eval_samples.jsonl") if {"set", "question", "score"} <= row.keys()]
    lines = []
    if len(evaluated) > 1:
        ends = {"before": evaluated[0], "after ": evaluated[-1]}
        if changed := unlike_evaluations(launches(read_config(run))):
            del ends["before"]
            lines.append(f"\nOnly the last evaluation is shown, as the launches differ in {', '.join(changed)}.")
        for name in _evaluations(evaluated[-1]):
            shown = [row for row in samples if row["set"] == name]
            for question in list(dict.fromkeys(row["question"] for row in shown)):
                answers = {row["step"]: row for row in shown if row["question"] == question}
                lines.append(f"\n{_brief(question)}")
                for label, end in ends.items():
                    if row := answers.get(end["step"]):
                        verdict = "right" if row.get("correct", row["score"]) == 1 else "wrong"
                        lines.append(f"  {label} ({verdict}): {_brief(_whole_response(row))}")
            lines.append(f"\n{name}")
            lines += [f"  {label}: {_evaluations(end).get(name, 'not evaluated')}" for label, end in ends.items()]
    if (run / "model").exists():
        lines.append(f"\nThe trained model is in {run / 'model'}")
    return "\n".join(lines)


def suggest_check(run: Path, step: int) -> None:
    """Show the command that checks a run's last step, if the records that it needs were kept."""
    start = max((n for n in run_folder.saved_steps(run) if n < step), default=0)
    if all(run_folder.record_path(run, n).exists() for n in range(start + 1, step + 1)):
        script = min(os.path.relpath(COMMANDS / "replay.py"), str(COMMANDS / "replay.py"), key=len)
        command = shlex.join(["python", script, str(run), "--reference"])
        say(f"To check its last step against the plain reference: {command}")


def describe_evaluation(metrics: dict[str, Any]) -> str:
    """One set's evaluation metrics as a line, with pass@2 before pass@16."""
    parts = []
    for name, value in sorted(metrics.items(), key=lambda item: (item[0].partition("@")[0], len(item[0]), item[0])):
        if "@" in name:
            parts.append(f"{name} {value:.1%}")
        if name.startswith("avg@") and "failed" in metrics:
            parts[-1] += f" to {value + metrics['failed']:.1%}"
        if name.startswith("avg@") and metrics.get("stderr") is not None:
            parts[-1] += f" ± {metrics['stderr']:.1%}"
    parts.append(f"finished {metrics['finished']:.0%}")
    if "problems" in metrics:
        parts.append(f"{metrics['problems']:,.0f} problem{'s' * (metrics['problems'] != 1)}")
    if "failed" in metrics:
        parts.append(f"the reward failed on {metrics['failed']:.1%}, so the true scores may be higher")
    return " | ".join(parts)


def _evaluations(metrics: dict[str, Any]) -> dict[str, str]:
    sets: dict[str, dict[str, Any]] = {}
    for key, value in metrics.items():
        if key.startswith("eval/"):
            name, _, metric = key.removeprefix("eval/").rpartition("/")
            sets.setdefault(name, {})[metric] = value
    return {name: describe_evaluation(values) for name, values in sets.items()}


def _whole_response(row: dict[str, Any]) -> str:
    """A logged response. If it has several turns, all of them with the replies between."""
    messages = row.get("messages") or [{"role": "assistant", "content": row["response"]}]
    first = [index for index, message in enumerate(messages) if message["role"] == "assistant"][-row.get("turns", 1)]
    return " ".join(x["content"] if x["role"] == "assistant" else f"[{x['content']}]" for x in messages[first:])


def _brief(text: str) -> str:
    """Text on one line, shortened in the middle, and without characters that would steer a terminal."""
    text = "".join(character if character.isprintable() else " " for character in text).strip()
    return text if len(text) <= 220 else f"{text[:140]} … {text[-75:]}"
