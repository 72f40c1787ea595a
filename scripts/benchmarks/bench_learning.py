"""Train grpo.py and TRL's GRPOTrainer on the demo's task, and plot held-out accuracy against steps and against time.

    python scripts/benchmarks/bench_learning.py --out runs/learning      # needs pip install '.[bench]'

Each run has a process of its own, and finished runs are kept. Our sampler evaluates both sides' weights, with the same
seeds. Time is that of the training steps, without loading, saving and evaluating.
"""

import importlib.util
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import transformers
import tyro
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # this checkout, whichever one is installed
import common
import grpo
from plain_rlvr.data.cells import as_messages
from plain_rlvr.distributed import devices
from plain_rlvr.model import model_files
from plain_rlvr.storage import atomic, run_folder

_OURS, _TRL, _TRL_DEFAULTS = "plain-rlvr", "TRL, same settings", "TRL, its defaults"
_MICRO_BATCH = 8  # TRL's default


@dataclass
class Args:
    """Print each side's accuracy and time, and write curves.png."""

    out: Path = Path("runs/learning")
    """A folder for each run's figures, and for the picture."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """One run of each side for each."""
    flags: str = "--preset demo --steps 12 --eval-every 4 --kl-coef 0 --loss-agg token-mean"
    """For grpo.py, as --flags="...". TRL gets the task, the batch and the optimizer from them, and has no KL term."""
    bf16: bool = True
    """TRL's defaults include bf16, which a CPU without instructions for it emulates very slowly."""


def train_ours(args: grpo.Args, folder: Path) -> tuple[list[float], dict[int, float]]:
    """Return the seconds of each step, and the accuracy at each step that was evaluated."""
    grpo.main(replace(args, out=str(folder), plot=False))
    rows = run_folder.read_log(folder / "metrics.jsonl")
    accuracy = {row["step"]: row[key] for row in rows for key in row if key.endswith(f"/avg@{args.eval_samples}")}
    return [row["time/step"] for row in rows[1:]], accuracy


def train_trl(args: grpo.Args, folder: Path, is_matched: bool, bf16: bool) -> tuple[list[float], dict[int, float]]:
    """Do the same with TRL. Unless `is_matched`, it gets only the task, the batch, the learning rate and `bf16`."""
    import trl

    task, times = common.Setup(replace(args, out=str(folder))).task, []
    assert task.train

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            times[-1] += time.perf_counter()

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        return [result.score for result in task.reward.score([turns[-1]["content"] for turns in completions], answer)]

    matched = {"lr_scheduler_type": "constant", "weight_decay": args.weight_decay, "gradient_checkpointing": False}
    matched |= {"bf16": bool(devices.gpu_count()), "generation_kwargs": {"eos_token_id": task.stop_ids}}
    config = trl.GRPOConfig(
        output_dir=str(folder),
        seed=args.seed,
        max_steps=args.steps,
        learning_rate=args.lr,
        num_generations=args.group_size,
        per_device_train_batch_size=_MICRO_BATCH,
        gradient_accumulation_steps=args.prompts_per_step * args.group_size // _MICRO_BATCH,
        max_completion_length=args.max_new_tokens,
        save_steps=args.eval_every,
        save_only_model=True,
        use_cpu=not devices.gpu_count(),
        report_to="none",
        **(matched if is_matched else {"bf16": bf16}),
    )
    rows = [{"prompt": as_messages(problem.prompt), "answer": problem.answer} for problem in task.train.problems]
    data = datasets.Dataset.from_list(rows)
    trl.GRPOTrainer(model_files.locate(args.model).folder, reward, config, data, callbacks=[Timer()]).train()
    models = {0: args.model} | {int(path.name.split("-")[1]): str(path) for path in folder.glob("checkpoint-*")}
    return times, {step: evaluate(replace(args, model=models[step], out=str(folder))) for step in sorted(models)}


def evaluate(args: grpo.Args) -> float:
    setup = common.Setup(args)
    sampler, _ = common.Sampler(setup), common.load_policy(setup, None)
    with sampler.awake(), setup.task.reward:
        ((_, _, metrics),) = sampler.evaluations()
    return metrics[f"avg@{args.eval_samples}"]


def curve(side: str, bench: Args, seed: int) -> list[tuple[int, float, float]]:
    """Train one side, and list for each evaluation the step, the minutes so far, and the accuracy in percent."""
    args = common.parse_args(grpo.Args, grpo.PRESETS, [*bench.flags.split(), "--seed", str(seed)])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "run")
        if side == _OURS:
            times, accuracy = train_ours(args, folder)
        else:
            times, accuracy = train_trl(args, folder, side == _TRL, bench.bf16)
    return [(step, sum(times[:step]) / 60, 100 * value) for step, value in accuracy.items()]


def plot(curves: dict[str, np.ndarray], path: Path) -> None:
    """Draw each side's `curves` [seeds, evaluations, 3]: a thin line per seed, and a thick one for their mean."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for column, (axes, label) in enumerate(zip(figure.subplots(1, 2, sharey=True), ["Steps", "Minutes"], strict=True)):
        for number, (side, seeds) in enumerate(curves.items()):
            axes.plot(seeds[..., column].T, seeds[..., 2].T, f"C{number}", linewidth=0.6, alpha=0.5)
            axes.plot(seeds[..., column].mean(0), seeds[..., 2].mean(0), f"C{number}o-", label=side)
        axes.set_xlabel(label)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Held-out accuracy, %")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=130)


def main(args: Args) -> None:
    common.require(importlib.util.find_spec("trl"), "TRL is not installed; pip install '.[bench]'")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report each run
    args.out.mkdir(parents=True, exist_ok=True)
    found: dict[str, list[Any]] = {_OURS: [], _TRL: [], _TRL_DEFAULTS: []}
    settings = [args.flags, args.bf16]
    for seed, side in itertools.product(args.seeds, found):
        path = args.out / f"{side} {seed}.json"
        if not path.exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                atomic.replace_json(path, [settings, process.submit(curve, side, args, seed).result()])
        recorded, points = json.loads(path.read_text())
        common.require(recorded == settings, f"{path} was made with other --flags or --bf16; choose another --out")
        found[side].append(points)
    curves = {side: np.array(seeds) for side, seeds in found.items()}
    for side, seeds in curves.items():
        finals = " ".join(f"{percent:.1f}%" for percent in seeds[:, -1, 2])
        print(f"{side:20}{seeds[:, -1, 1].mean():6.1f} min, accuracy {finals}")
    plot(curves, args.out / "curves.png")


if __name__ == "__main__":
    main(tyro.cli(Args))
