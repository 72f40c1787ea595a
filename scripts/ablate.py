"""Run the rows of DAPO's or VAPO's ablation table over several seeds, and write a table and a plot.

    python scripts/ablate.py dapo                                  # a small task that is made on the spot
    python scripts/ablate.py vapo --jobs 1 -- --preset gpu         # flags after -- go to every run
    python scripts/ablate.py dapo --print-commands -- --model Qwen2.5-32B

The same command again resumes. With --model or --preset among the flags, the small task is not used.
"""

import importlib
import os
import shlex
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro
from matplotlib.figure import Figure

import chain_task
from plain_rlvr import run_folder

_ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(_ROOT))
import common

_SMALL_TASK_FLAGS = {
    "both": "--prompts-per-step 8 --group-size 8 --minibatch-size 16 --max-prompt-tokens 16 --max-new-tokens 28 "
    "--lr 1e-4 --warmup-steps 0 --eval-samples 2 --eval-top-p 1 --eval-every 1000 --save-every 10 --engine torch "
    "--nproc 1 --reward-workers 1 --keep-checkpoints 1",
    "dapo": "--steps 16",
    "vapo": "--steps 22 --critic-warmup-steps 6 --critic-lr 3e-4 --alpha 0.5",
}


@dataclass(kw_only=True)
class Args:
    """Run an ablation table. Flags after -- are given to the training script."""

    paper: tyro.conf.Positional[Literal["dapo", "vapo"]]
    """Whose table."""
    seeds: int = 3
    """Runs per row."""
    out: Path = Path("runs/ablation")
    """Holds the small task, one folder per run, and PAPER.md and PAPER.png."""
    jobs: int | None = None
    """Runs at a time, which share the cores. By default one per core on the small task, else 1."""
    print_commands: bool = False
    """Print each row's command, and run nothing."""


@dataclass(frozen=True)
class Row:
    name: str
    published: int  # AIME 2024 avg@32 with Qwen2.5-32B, from the paper's Table 1
    flags: str


def dapo_rows() -> list[Row]:
    """Each row adds one technique to those above it."""
    later = ["--clip-high 0.2", "--overlong-factor 0", "--loss-agg seq-mean-token-mean", "--no-dynamic-sampling"]
    names = ["+ overlong filtering", "+ clip-higher", "+ soft overlong punishment", "+ token-level loss"]
    ladder = zip([*names, "+ dynamic sampling"], [36, 38, 41, 42, 50], strict=True)
    rows = [Row(name, score, " ".join(["--overlong-filter", *later[i:]])) for i, (name, score) in enumerate(ladder)]
    return [Row("naive GRPO", 30, " ".join(later)), *rows]


def vapo_rows(full: Any) -> list[Row]:
    """Each removal keeps the number of the policy's steps and of responses per step that `full` has."""
    responses, policy_steps = full.prompts_per_step * full.group_size, full.steps - full.critic_warmup_steps
    removals = [
        Row("without value pretraining", 11, f"--critic-warmup-steps 0 --steps {policy_steps}"),
        Row("without decoupled GAE", 33, "--no-decoupled-gae"),
        Row("without length-adaptive GAE", 45, "--no-length-adaptive-gae"),
        Row("without clip-higher", 46, "--clip-high 0.2"),
        Row("without token-level loss", 53, "--loss-agg seq-mean-token-mean"),
        Row("without positive-example loss", 54, "--positive-coef 0"),
        Row("without group sampling", 55, f"--prompts-per-step {responses} --group-size 1"),
    ]
    return [Row("vanilla PPO", 5, " ".join(row.flags for row in removals)), *removals, Row("VAPO", 60, "")]


def small_task_flags(paper: str, task: Path) -> list[str]:
    files = ["--model", task / "model", "--data", task / "train.jsonl", "--eval-data", task / "test.jsonl"]
    settings = f"{_SMALL_TASK_FLAGS['both']} {_SMALL_TASK_FLAGS[paper]}".split()
    return [*map(str, files), "--reward", chain_task.__file__, *settings]


def _run_folder(args: Args, row: Row, seed: int) -> Path:
    return args.out / args.paper / f"{row.name.strip('+ ').replace(' ', '-').lower()}-seed{seed}"


def _train(command: list[str], out: Path, threads: int) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    log = out.with_suffix(".log")
    with log.open("a") as file:
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        status = subprocess.run(command, stdout=file, stderr=subprocess.STDOUT, env=environment).returncode
    common.require(status == 0, f"{out.name} failed: {log.read_text().strip().rpartition(os.linesep)[2]} (see {log})")
    common.say(f"{out.name} is done")


def _accuracies(run: Path) -> list[float]:
    """avg@k in percent at each evaluation, averaged over the evaluation sets."""
    evaluations = [row for row in run_folder.read_log(run / "metrics.jsonl") if "time/eval" in row]
    return [100 * statistics.mean(value for key, value in row.items() if "/avg@" in key) for row in evaluations]


def _mean_and_error(values: list[float]) -> tuple[float, float]:
    return statistics.mean(values), statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0.0


def _report(args: Args, rows: list[Row]) -> None:
    curves = [[_accuracies(_run_folder(args, row, seed)) for seed in range(args.seeds)] for row in rows]
    start = statistics.mean(curve[0] for seeds in curves for curve in seeds)
    finals = [_mean_and_error([curve[-1] for curve in seeds]) for seeds in curves]
    lines = ["| Row | Here | Each seed | Paper |", "|---|--:|---|--:|", f"| before training | {start:.1f} | | |"]
    for row, seeds, (mean, error) in zip(rows, curves, finals, strict=True):
        each = ", ".join(f"{curve[-1]:.1f}" for curve in seeds)
        lines.append(f"| {row.name} | {mean:.1f} ± {error:.1f} | {each} | {row.published} |")
    (args.out / f"{args.paper}.md").write_text("\n".join(lines) + "\n")
    common.say("\n".join(lines))

    figure = Figure(figsize=(9, 1 + 0.35 * len(rows)), layout="constrained")
    here, paper = figure.subplots(1, 2, sharey=True)
    names, (means, errors) = [row.name for row in rows], zip(*finals, strict=True)
    here.errorbar(means, names, xerr=errors, fmt="o", capsize=3)
    here.axvline(start, color="gray", linestyle="--", label="before training")
    here.set(title=f"Here: mean and standard error of {args.seeds} seeds", xlabel="final accuracy, %")
    here.legend(frameon=False, loc="best")
    here.invert_yaxis()
    paper.barh(names, [row.published for row in rows], height=0.5, color="gray")
    paper.set(title="Paper: Qwen2.5-32B", xlabel="AIME 2024 avg@32, %")
    figure.savefig(args.out / f"{args.paper}.png", dpi=110)


def main(args: Args, flags: list[str]) -> None:
    common.require(args.seeds > 0 and (args.jobs is None or args.jobs > 0), "--seeds and --jobs must be at least 1")
    is_small = not any(flag.startswith(("--model", "--preset")) for flag in flags)
    if is_small:
        flags = small_task_flags(args.paper, args.out / "task") + flags
    script = importlib.import_module(args.paper)
    full = common.parse_args(script.Args, script.PRESETS, flags)
    common.require(full.eval_every, "the table is made of evaluations, so --eval-every cannot be 0")
    rows = dapo_rows() if args.paper == "dapo" else vapo_rows(full)
    if args.print_commands:
        for row in rows:
            common.say(shlex.join(["python", f"{args.paper}.py", *flags, *row.flags.split()]) + f"  # {row.name}")
        return

    if is_small and not (args.out / "task/model").exists():
        common.say("Making the task and fine-tuning its model.")
        chain_task.write(args.out / "task")
    cores = os.cpu_count() or 1
    jobs = args.jobs or (cores if is_small else 1)

    def train(row: Row, seed: int) -> None:
        out = _run_folder(args, row, seed)
        own_flags = [*row.flags.split(), "--seed", str(seed), "--out", str(out)]
        _train([sys.executable, str(_ROOT / f"{args.paper}.py"), *flags, *own_flags], out, max(1, cores // jobs))

    with ThreadPoolExecutor(jobs) as threads:
        list(threads.map(lambda run: train(*run), [(row, seed) for seed in range(args.seeds) for row in rows]))
    _report(args, rows)


if __name__ == "__main__":
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    main(tyro.cli(Args, args=own), sys.argv[len(own) + 2 :])
