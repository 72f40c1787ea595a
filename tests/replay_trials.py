"""Show that `replay.py --reference` catches faults that are planted in the base, and passes honest runs.

python tests/replay_trials.py [HONEST_RUNS [SEED]]
"""

import contextlib
import functools
import io
import json
import random
import re
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import conftest  # noqa: F401 (the tests' environment)

sys.path[:0] = [str(Path(__file__).parent.parent), str(Path(__file__).parent.parent / "scripts")]

import torch  # noqa: E402
import transformers  # noqa: E402

import common  # noqa: E402
import replay  # noqa: E402
import tiny  # noqa: E402
from plain_rlvr.model import forward, loading, model  # noqa: E402
from plain_rlvr.rollout import torch_engine  # noqa: E402
from plain_rlvr.storage import tensor_files  # noqa: E402


def wrapping(owner, name, change):
    """Replace a function by `change(original, *arguments)`."""
    original = getattr(owner, name)
    return lambda: mock.patch.object(owner, name, lambda *args, **kwargs: change(original, *args, **kwargs))


def editing_micro_batches(edit):
    def make_and_edit(make, micro, *args):
        make(micro, *args)
        edit(micro)

    return wrapping(common.MicroBatch, "__init__", make_and_edit)


def first_tokens_count_as_sampled(with_replies, response):
    ids, _ = with_replies(response)
    return ids, torch.arange(len(ids)) < len(response.ids)


def wake_with_first_weights(_, engine, policy):
    engine._lm = transformers.AutoModelForCausalLM.from_pretrained("model")


def without_temperature(serve, lm, requests, settings):
    return serve(lm, requests, torch_engine.replace(settings, temperature=1.0))


# Each fault has its patch, a script and flags under which it matters, and the first stage that must show it.
FAULTS = {
    "log-probs shifted by a token": (
        editing_micro_batches(lambda micro: micro.predictors.sub_(1).clamp_(min=0)),
        "grpo",
        "policy gradient 1",
    ),
    "attention that leaks between packed responses": (
        editing_micro_batches(lambda micro: setattr(micro, "segments", [(micro.ids.shape[1], True)])),
        "dapo",
        "policy gradient 1",
    ),
    "a denominator per micro-batch": (
        wrapping(common.MicroBatch, "aggregate", lambda _, micro, losses, weights: losses.mean()),
        "dapo --micro-batch-tokens 24",
        "policy gradient 1",
    ),
    "gradients that are not reduced over ranks": (
        wrapping(loading, "wrap", lambda _, network, ranks: network),
        "grpo --nproc 2 --steps 1",
        "policy gradient 1",
    ),
    "gradients averaged over ranks where they should add up": (
        wrapping(common.Model, "backward", lambda backward, own, loss: backward(own, loss / own.ranks.pool_size)),
        "grpo --nproc 2 --parallel fsdp",
        "policy gradient 1",
    ),
    "reply tokens in the loss": (
        wrapping(common.Response, "with_replies", first_tokens_count_as_sampled),
        f"grpo {tiny.DIALOGUE}",
        "policy gradient 1",
    ),
    "no temperature in the trainer": (
        wrapping(forward.Network, "__init__", lambda make, own, lm, head, _, dtype: make(own, lm, head, 1.0, dtype)),
        "grpo --temperature 0.8",
        "policy gradient 1",
    ),
    "no temperature in the sampler": (
        wrapping(torch_engine, "serve", without_temperature),
        "grpo --temperature 0.8",
        "sampler's log-probs",
    ),
    "stale sampler weights": (
        wrapping(torch_engine.TorchEngine, "wake", wake_with_first_weights),
        "grpo",
        "sampler's log-probs",
    ),
    "GAE that runs across responses": (
        wrapping(common, "gae", lambda gae, r, v, lengths, *more: gae(r, v, lengths.sum(0, keepdim=True), *more)),
        "ppo",
        "advantage",
    ),
    "values that see their own token": (
        editing_micro_batches(lambda micro: micro.predictors.add_(1).clamp_(max=micro.ids.shape[1] - 1)),
        "vapo --critic-warmup-steps 2",
        "critic gradient 1",
    ),
    "a LoRA reference with its adapters on": (
        wrapping(model.AdaptersOff, "infer", lambda _, own, packed: own.network.infer(packed)),
        "ppo --lora-rank 2 --kl-coef 0.1 --lr 1e-2",
        "reward",
    ),
    "optimizer state that is lost on a resume": (
        wrapping(tensor_files, "load_training_state", lambda load, *args: load(*args[:3], None)),
        "grpo",
        "policy's change",
    ),
}


def train(script, flags, fault=None):
    """Run a script's file as its command line does. Each rank of a larger job comes back through this file."""
    ranks = int([1, *re.findall(r"--nproc (\d)", " ".join(flags))][-1])
    if ranks > 1:
        command = [sys.executable, tiny.ROOT / "tests/relaunch.py", str(ranks), __file__, "rank", fault or "", script]
        done = tiny.run([*command, *flags], fork=True)
        assert done.returncode == 0, done.stderr
    else:
        as_rank(fault, script, *flags)


def as_rank(fault, script, *flags):
    with FAULTS[fault][0]() if fault else contextlib.nullcontext(), mock.patch.object(sys, "argv", [script, *flags]):
        runpy.run_path(str(script), run_name="__main__")


def check(run, *flags):
    """What replay.py prints, and its error if it ends with one."""
    if json.loads(Path(run, "config.json").read_text())["ranks"] > 1:
        done = tiny.run([sys.executable, replay.__file__, run, *flags], fork=True)
        return done.stdout, done.stderr if done.returncode else None
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            replay.main([str(run), *flags])
        except SystemExit as error:
            return printed.getvalue(), str(error)
    return printed.getvalue(), None


def stage_that_catches(fault, out):
    """Train two steps with a resume between them, and check the last. The run's own alarm is off."""
    patch, command, _ = FAULTS[fault]
    script, _, flags = command.partition(" ")
    for steps in [1] if "--steps" in flags else [1, 2]:
        words = tiny.words(script, out, f"--prompts-per-step 6 --max-logprob-gap 99 --steps {steps} {flags}")
        train(tiny.ROOT / f"{script}.py", words, fault)
    with patch():  # a real fault would still be there
        _, error = check(out, "--reference")
    return error and error.strip().partition("disagrees, first in: ")[2]


RECIPES = {
    "CISPO": ("dapo", "--clip-low 1 --dual-clip None"),
    "High-entropy tokens": ("dapo", ""),
    "On-policy distillation": ("grpo", "--teacher qwen2"),
    "A moving-average reference": ("grpo", "--kl-coef 0.1"),
    "A curriculum by pass rate": ("grpo", ""),
    "ReMax": ("grpo", ""),
    "Monte Carlo values": ("grpo", "--branches 2 --segment-tokens 6 --max-turns 1"),
    "Expert text in a group": ("grpo", "--expert-key answer --rollout-budget None"),
    "Majority-vote rewards": ("grpo", "--reward first_digit.py"),
}
MODELS = {"qwen2": {}, "gpt2": {}, "mistral": {"sliding_window": 4}}


def write_models(folder):
    for kind, settings in MODELS.items():
        if not (folder / kind).exists():
            tiny.write_model(folder / kind, kind, **settings)


def draw_run(rng, folder):
    """A script's file, the paper that it is a copy of, and flags."""
    paper, kind = rng.choice(tiny.SCRIPTS), rng.choice(["current"] * 6 + ["recipe"])
    script = tiny.ROOT / f"{paper}.py"
    options = [
        [f"--seed {rng.randrange(1000)}"],
        [f"--model {name}" for name in ["model", *MODELS]],
        [f"--loss-agg {mode}" for mode in tiny.MODES],
        ["--lr 1e-3", "--lr 1e-4", "--lr 1e-2"],
        ["", "--temperature 0.7", "--temperature 1.3"],
        ["", "--minibatch-size 8", "--minibatch-size 2"],
        ["", "--micro-batch-tokens 20", "--activation-checkpointing True", "--offload True"],
        ["", "", "--lora-rank 2"],
        ["", "", "--compute-dtype bfloat16"],
        ["", "", tiny.DIALOGUE],
        ["", "", "--tis-cap 2", "--tis-cap 2 --rollout-budget 4"],
        ["", "--entropy-coef 0.01"],
        ["--save-every 0", "--save-every 1", "--save-every 2"],
    ]
    if kind == "recipe":
        heading, script = rng.choice(list(RECIPES)), folder / "recipe.py"
        script.write_text(tiny.recipe(heading))
        paper, flags = RECIPES[heading]
        options.append([flags])
    elif paper == "grpo":
        options.append(["", "--kl-coef 0", "--no-divide-by-std"])
    elif paper == "dapo":
        options.append(
            ["", "--overlong-filter", "--no-dynamic-sampling", "--loss-agg token-mean --legacy-accumulation"]
        )
    else:
        options += [["", "--kl-coef 0.1", "--kl-coef 0.1 --kl-target 0.01 --kl-estimator k3"], ["", "--epochs 2"]]
        options.append(["", "--critic-warmup-steps 1", "--gamma 0.9 --no-whiten"])
    split = ["--nproc 2 --critic-ranks 1"] * (paper in ("ppo", "vapo"))
    options.append([""] * 8 + ["--nproc 2", "--nproc 2 --parallel fsdp", *split])
    return script, paper, " ".join(["--prompts-per-step 4", *filter(None, map(rng.choice, options))])


def honest_run(rng, folder):
    """Train with random settings, and check a random step. Returns the settings, the output and any error."""
    script, paper, flags = draw_run(rng, folder)
    steps = rng.randint(1, 3)
    train(script, tiny.words(paper, folder / "run", f"{flags} --steps {steps} --keep-rollouts all"))
    step = rng.randint(1, steps)
    return f"{script.name} {flags}, step {step}", *check(folder / "run", "--reference", f"--step={step}")


def main(runs=50, seed=0):
    show, failures, worst = functools.partial(print, file=sys.__stdout__, flush=True), 0, {}
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(tiny.write_task(Path(temporary))):
        write_models(Path())
        for fault, (*_, expected) in FAULTS.items():
            stage = stage_that_catches(fault, tempfile.mkdtemp(dir="."))
            failures += stage != expected
            show(f"{fault}: {stage or 'NOT CAUGHT'}")
        for number in range(runs):
            settings, printed, error = honest_run(random.Random(f"{seed} {number}"), Path(tempfile.mkdtemp(dir=".")))
            failures += bool(error)
            if error or "not judged" in printed:
                show(
                    f"{'FALSE ALARM' if error else 'partly judged'} in run {number}: {settings}\n{printed}{error or ''}"
                )
            for stage, found in re.findall(r"^(?:ok|DIFFERS) +(.*?) +(\d\.\de\S+) ", printed, re.MULTILINE):
                stage = re.sub(
                    r"^(policy|critic|reference)('s)? ", "", re.sub(r"gradients? (?!1$).*", "later gradients", stage)
                )
                key = "bf16" if "bfloat16" in settings else "fp32", stage
                worst[key] = max(worst.get(key, 0), float(found))
    for (dtype, stage), error in sorted(worst.items()):
        show(f"largest error in {dtype}, {stage}: {error:.1e}")
    show(f"{len(FAULTS)} faults and {runs} honest runs; {failures} failed")
    return failures


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        as_rank(*sys.argv[2:])
    else:
        with contextlib.redirect_stdout(io.StringIO()):
            sys.exit(main(*map(int, sys.argv[1:])) > 0)
