"""Run the variants in DAPO's or VAPO's ablation table over several seeds, and write tables and plots.

    python scripts/benchmarks/ablate.py dapo                                  # the task of testbed.py, made on the spot
    python scripts/benchmarks/ablate.py vapo --jobs 1 -- --preset gpu         # flags after -- go to every run
    python scripts/benchmarks/ablate.py dapo --print-commands -- --model Qwen2.5-32B

The same command again resumes. A flag after -- replaces the small task's, and with --model or --preset that task is not
used. See docs/ablations.md.
"""

import filecmp
import importlib
import itertools
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tyro
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # this checkout, whichever one is installed
import chain_task
import common
import testbed
from plain_rlvr import COMMANDS
from plain_rlvr.reports.seeds import difference, estimate
from plain_rlvr.storage import run_folder

_TESTBED_FLAGS = {  # docs/ablations.md gives the rule behind each number
    "both": "--prompts-per-step 16 --minibatch-size 8 --max-prompt-tokens 16 --warmup-steps 0 --eval-top-p 1 "
    "--eval-every 1000 --save-every 0 --engine torch --nproc 1 --reward-workers 1",
    "dapo": "--steps 12 --group-size 8 --lr 1e-4 --eval-samples 4",
    "vapo": "--steps 66 --critic-warmup-steps 50 --group-size 4 --lr 2e-4 --critic-lr 1e-3 --eval-samples 1 "
    "--micro-batch-tokens 4096",
}
_LENGTHS = {"dapo": 0, "vapo": 150}
_CHAIN_TASK_FLAGS = {  # for a folder that already holds the task of chain_task.py
    "both": "--prompts-per-step 8 --group-size 8 --minibatch-size 16 --max-prompt-tokens 16 --max-new-tokens 28 "
    "--lr 1e-4 --warmup-steps 0 --eval-samples 2 --eval-top-p 1 --eval-every 1000 --save-every 10 --engine torch "
    "--nproc 1 --reward-workers 1 --keep-checkpoints 1",
    "dapo": "--steps 16",
    "vapo": "--steps 22 --critic-warmup-steps 6 --critic-lr 3e-4 --alpha 0.5",
}
_DIAGNOSTICS = {  # a metric's title, and its format in the table
    "train/accuracy": ("Training accuracy", ".1%"),
    "policy/clip_fraction": ("Clip fraction", ".2%"),
    "policy/entropy": ("Entropy", ".3f"),
    "train/truncated": ("Truncated", ".1%"),
    "train/response_length": ("Length", ".1f"),
    "sampling/kept": ("Groups kept", ".0%"),
    "critic/explained_variance": ("Explained variance", ".2f"),
    "tokens/sampled": ("Sampled tokens", ",.0f"),
}

Log = list[dict[str, Any]]  # the lines of one run's metrics.jsonl


@dataclass(kw_only=True)
class Args:
    """Run an ablation table. Flags after -- are given to the training script."""

    paper: tyro.conf.Positional[Literal["dapo", "vapo"]]
    """Whose table."""
    seeds: int = 3
    """Runs per variant."""
    out: Path = Path("runs/ablation")
    """Holds the small task, one folder per run, and PAPER.md and PAPER.png."""
    jobs: int | None = None
    """Runs at a time, which share the cores unless OMP_NUM_THREADS is set.
    By default one per core on the small task, else 1."""
    print_commands: bool = False
    """Print each variant's command, and run nothing."""
    length: int | None = None
    """Tokens to which the small task's responses are drawn out. By default 150 for VAPO, and 0 for DAPO."""


@dataclass(frozen=True)
class Variant:
    name: str
    published: int  # AIME 2024 avg@32 with Qwen2.5-32B, from the paper's Table 1
    flags: str
    shares_pretraining: bool = False  # its flags leave VAPO's value pretraining as it is


def dapo_variants() -> list[Variant]:
    """Each variant adds one technique to those before it."""
    later = ["--clip-high 0.2", "--overlong-factor 0", "--loss-agg seq-mean-token-mean", "--no-dynamic-sampling"]
    names = ["+ overlong filtering", "+ clip-higher", "+ soft overlong punishment", "+ token-level loss"]
    ladder = zip([*names, "+ dynamic sampling"], [36, 38, 41, 42, 50], strict=True)
    rest = [Variant(name, score, " ".join(["--overlong-filter", *later[i:]])) for i, (name, score) in enumerate(ladder)]
    return [Variant("naive GRPO", 30, " ".join(later)), *rest]


def vapo_variants(full: Any) -> list[Variant]:
    """Each removal keeps the number of the policy's steps and of responses per step that `full` has."""
    responses, policy_steps = full.prompts_per_step * full.group_size, full.steps - full.critic_warmup_steps
    removals = [
        Variant("without value pretraining", 11, f"--critic-warmup-steps 0 --steps {policy_steps}"),
        Variant("without decoupled GAE", 33, "--no-decoupled-gae", shares_pretraining=True),
        Variant("without length-adaptive GAE", 45, "--no-length-adaptive-gae", shares_pretraining=True),
        Variant("without clip-higher", 46, "--clip-high 0.2", shares_pretraining=True),
        Variant("without token-level loss", 53, "--loss-agg seq-mean-token-mean"),
        Variant("without positive-example loss", 54, "--positive-coef 0", shares_pretraining=True),
        Variant("without group sampling", 55, f"--prompts-per-step {responses} --group-size 1"),
    ]
    vanilla = Variant("vanilla PPO", 5, " ".join(variant.flags for variant in removals))
    return [vanilla, *removals, Variant("VAPO", 60, "", shares_pretraining=True)]


def small_task_flags(paper: str, task: Path, table: dict[str, str] = _CHAIN_TASK_FLAGS) -> list[str]:
    files = ["--model", task / "model", "--data", task / "train.jsonl", "--eval-data", task / "test.jsonl"]
    settings = f"{table['both']} {table[paper]}".split()
    return [*map(str, files), "--reward", chain_task.__file__, *settings]


def _override(defaults: list[str], given: list[str]) -> list[str]:
    """Each given flag replaces its pair in `defaults`. A script would join the files of two --data flags."""
    names = {word.partition("=")[0].replace("_", "-") for word in given}
    pairs = zip(defaults[::2], defaults[1::2], strict=True)
    return [word for pair in pairs if pair[0] not in names for word in pair] + given


def _folder(args: Args, name: str) -> Path:
    return args.out / (f"{name}-{args.length}" if args.length else name)


def _run_folder(args: Args, variant: Variant, seed: int) -> Path:
    return _folder(args, args.paper) / f"{variant.name.strip('+ ').replace(' ', '-').lower()}-seed{seed}"


def logs_of(args: Args, variant: Variant) -> list[Log]:
    return [run_folder.read_log(_run_folder(args, variant, seed) / "metrics.jsonl") for seed in range(args.seeds)]


def _continue_from(pretrained: Path, out: Path) -> list[str]:
    """Begin a run as a copy of another. Only until its first launch may its settings differ from the recorded ones."""
    if not out.exists():
        shutil.copytree(pretrained, out.with_suffix(".new"), dirs_exist_ok=True).rename(out)
    return ["--accept-changes"] if filecmp.cmp(pretrained / "config.json", out / "config.json", shallow=False) else []


def _train(command: list[str], out: Path, threads: int) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    log = out.with_suffix(".log")
    with log.open("a") as file:
        environment = {"OMP_NUM_THREADS": str(threads)} | os.environ
        status = subprocess.run(command, stdout=file, stderr=subprocess.STDOUT, env=environment).returncode
    common.require(status == 0, f"{out.name} failed: {log.read_text().strip().rpartition(os.linesep)[2]} (see {log})")
    common.say(f"{out.name} is done")


def accuracies(log: Log) -> list[float]:
    """avg@k in percent at each evaluation, averaged over the evaluation sets."""
    evaluations = [line for line in log if "time/eval" in line]
    return [100 * statistics.mean(value for key, value in line.items() if "/avg@" in key) for line in evaluations]


def _curve(logs: list[Log], metric: str) -> dict[int, float]:
    """A metric's mean over seeds at each step. Step 1 is the policy's first, so value pretraining ends at step 0."""
    values: dict[int, list[float]] = {}
    for log in logs:
        pretraining = sum("critic/lr" in line and "policy/lr" not in line for line in log)
        for line in log:
            if line.get(metric) is not None:
                values.setdefault(line["step"] - pretraining, []).append(line[metric])
    return {step: statistics.fmean(values[step]) for step in sorted(values)}


def _accuracy_table(paper: str, variants: list[Variant], logs: list[list[Log]]) -> list[str]:
    """Final accuracy, and its change from the variant before (DAPO) or from the last one (VAPO), paired by seed."""
    start = statistics.mean(accuracies(log)[0] for seeds in logs for log in seeds)
    finals = [{seed: accuracies(log)[-1] for seed, log in enumerate(seeds)} for seeds in logs]
    lines = ["| Row | Here | Change | Each seed | Paper |", "|---|--:|--:|---|--:|"]
    lines.append(f"| before training | {start:.1f} | | | |")
    for index, (variant, own) in enumerate(zip(variants, finals, strict=True)):
        baseline = finals[max(0, index - 1) if paper == "dapo" else -1]
        change = "" if own is baseline else difference(own, baseline)
        each = ", ".join(f"{accuracy:.1f}" for accuracy in own.values())
        cells = [variant.name, estimate(list(own.values())), change, each, str(variant.published)]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _diagnostics_table(variants: list[Variant], logs: list[list[Log]], metrics: list[str]) -> list[str]:
    """Each metric's mean over the seeds and the policy's steps, and what value pretraining reached."""
    lines = [f"| Row | {' | '.join(_DIAGNOSTICS[name][0] for name in metrics)} |", "|---|" + "--:|" * len(metrics)]
    for variant, seeds in zip(variants, logs, strict=True):
        cells = []
        for name in metrics:
            values = [value for step, value in _curve(seeds, name).items() if step > 0]
            cells.append(format(statistics.fmean(values), _DIAGNOSTICS[name][1]) if values else "")
        lines.append(f"| {variant.name} | {' | '.join(cells)} |")
    if last := [value for step, value in _curve(logs[-1], "critic/explained_variance").items() if step <= 0][-10:]:
        lines += ["", f"Explained variance in the last {len(last)} pretraining steps: {statistics.fmean(last):.2f}"]
    return lines


def _plot(variants: list[Variant], logs: list[list[Log]], metrics: list[str]) -> Figure:
    """One panel per metric, with one line per variant. That of sampled tokens shows the accuracy that they bought."""
    figure = Figure(figsize=(13, 6), layout="constrained")
    *panels, legend = figure.subplots(2, 4).flat
    for panel, name in zip(panels, metrics, strict=False):
        for variant, seeds in zip(variants, logs, strict=True):
            curve = _curve(seeds, name)
            if name == "tokens/sampled":
                panel.plot(list(itertools.accumulate(curve.values())), list(_curve(seeds, "train/accuracy").values()))
                panel.set(title="Training accuracy", xlabel="tokens sampled so far")
                panel.ticklabel_format(axis="x", scilimits=(0, 0))
            else:
                steps = [step for step in curve if step > 0 or name.startswith("critic/")]
                panel.plot(steps, [curve[step] for step in steps], label=variant.name)
                panel.set(title=_DIAGNOSTICS[name][0], xlabel="policy step")
    legend.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False)
    legend.axis("off")
    return figure


def _report(args: Args, variants: list[Variant]) -> None:
    logs = [logs_of(args, variant) for variant in variants]
    metrics = [name for name in _DIAGNOSTICS if _curve(logs[-1], name)]
    text = "\n".join([*_accuracy_table(args.paper, variants, logs), "", *_diagnostics_table(variants, logs, metrics)])
    (args.out / f"{args.paper}.md").write_text(text + "\n")
    common.say(text)
    _plot(variants, logs, metrics).savefig(args.out / f"{args.paper}.png", dpi=100)


def settings(args: Args, flags: list[str]) -> tuple[Args, list[str], Any]:
    """`args` with the testbed's length, or None on another task; the flags of every run; and what those parse to."""
    common.require(args.seeds > 0 and (args.jobs is None or args.jobs > 0), "--seeds and --jobs must be at least 1")
    own = [flag for flag in flags if flag.partition("=")[0] in ("--seed", "--out")]
    common.require(not own, f"each run gets its own {' and '.join(own)}; use --seeds or --out before the --")
    is_small = not any(flag.startswith(("--model", "--preset")) for flag in flags)
    if is_small and not (args.out / "task/model").exists():
        length = _LENGTHS[args.paper] if args.length is None else args.length
        common.require(length >= 0, "a length cannot be negative")
        args = replace(args, length=length)
        task = small_task_flags(args.paper, _folder(args, "testbed"), _TESTBED_FLAGS)
        flags = _override([*task, "--max-new-tokens", str(testbed.max_new_tokens(length))], flags)
    else:
        common.require(args.length is None, "only the task of testbed.py has a length, and these runs use another")
        flags = _override(small_task_flags(args.paper, args.out / "task"), flags) if is_small else flags
    script = importlib.import_module(args.paper)
    full = common.parse_args(script.Args, script.PRESETS, flags)
    common.require(full.eval_every, "the table is made of evaluations, so --eval-every cannot be 0")
    return replace(args, jobs=args.jobs or (os.cpu_count() if is_small else 1)), flags, full


def train_all(args: Args, flags: list[str], full: Any, variants: list[Variant]) -> None:
    """Train each variant with each seed. On the testbed, one value pretraining per seed serves several."""
    if args.length is not None and not (_folder(args, "testbed") / "model").exists():
        common.say("Making the task and fine-tuning its model.")
        testbed.write(_folder(args, "testbed"), length=args.length)
    warmup = full.critic_warmup_steps if args.paper == "vapo" and args.length else 0
    pretraining = Variant("value pretraining", 0, f"--steps {warmup} --save-every {warmup}")
    is_shared, jobs = 0 < warmup < full.steps, args.jobs or 1

    def train(seed: int, variant: Variant) -> None:
        out = _run_folder(args, variant, seed)
        own_flags = [*variant.flags.split(), "--seed", str(seed), "--out", str(out)]
        if is_shared and variant.shares_pretraining:
            own_flags += ["--steps", str(full.steps), "--save-every", str(full.save_every)]  # not the pretraining's
            own_flags += _continue_from(_run_folder(args, pretraining, seed), out)
        script = str(COMMANDS.parent / f"{args.paper}.py")
        _train([sys.executable, script, *flags, *own_flags], out, max(1, (os.cpu_count() or 1) // jobs))

    first = [pretraining] * is_shared + [variant for variant in variants if not variant.shares_pretraining]
    with ThreadPoolExecutor(jobs) as threads:
        for stage in (first, [variant for variant in variants if variant.shares_pretraining]):
            list(threads.map(lambda run: train(*run), itertools.product(range(args.seeds), stage)))


def main(args: Args, flags: list[str]) -> None:
    args, flags, full = settings(args, flags)
    variants = dapo_variants() if args.paper == "dapo" else vapo_variants(full)
    if args.print_commands:
        for variant in variants:
            command = shlex.join(["python", f"{args.paper}.py", *flags, *variant.flags.split()])
            common.say(f"{command}  # {variant.name}")
        return
    train_all(args, flags, full, variants)
    _report(args, variants)


if __name__ == "__main__":
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    main(tyro.cli(Args, args=own), sys.argv[len(own) + 2 :])
