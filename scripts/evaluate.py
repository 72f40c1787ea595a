"""Evaluate a model or a run folder on any data sets, and save every response.

python scripts/evaluate.py --model runs/dapo-Qwen2.5-1.5B-seed0 --data math500.jsonl aime.parquet --samples 32
"""

import json
import math
import os
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tyro

from plain_rlvr import use_own_scripts
from plain_rlvr.rewards.pool import BUILT_IN
from plain_rlvr.settings import LaunchArgs, PromptArgs, RewardArgs, command_line, take_sources
from plain_rlvr.storage import atomic, resume, saved_models
from plain_rlvr.storage.run_config import CODE_SECONDS, find_path, read_config, reward_as_it_ran
from plain_rlvr.train import progress

use_own_scripts()
import common


@dataclass(kw_only=True)
class Args(LaunchArgs, PromptArgs, RewardArgs):
    """Report avg@k, pass@1 to k and maj@k. For a run and any model in its folder, what is left at None is the run's.

    So is --continue-final-message, if the run had it. An empty --prompt-template turns the run's off. A reward file or
    a row function runs only if you name it. Without a run, the defaults are --reward math and --chat-template auto.
    """

    model: str
    """A run folder (its newest step), a checkpoint, a model folder, a Hub id or a short name."""
    data: tuple[str, ...] | None = None
    """One or more files, folders or Hub ids."""
    out: Path = Path("runs/evaluation")
    """A new folder for responses.jsonl and results.json."""
    samples: int | None = None
    """Responses per problem, k. By default 8."""
    problems: int | None = None
    """Use only the first so many problems of each set. By default all, even if the run used fewer."""
    max_prompt_tokens: int | None = None
    """The room that the engine reserves for a prompt. A longer prompt raises it, so every problem is asked whole."""
    max_new_tokens: int | None = None
    """By default 1,024."""
    max_turns: int | None = None
    """Most turns of the model, for a reward file with an Env, TOOLS or reply. By default 1."""
    temperature: float | None = None
    """By default 1."""
    top_p: float | None = None
    """By default 1."""
    seed: int | None = None
    """Seeds the responses, also in place of a run's --eval-seed. By default 0."""
    eval_seed: int | None = None
    """The same under its name in training. It wins over --seed."""
    compute_dtype: Literal["auto", "float32", "bfloat16"] | None = None
    """Precision of the arithmetic. By default bfloat16 on a GPU."""

    # These inherit their help, but not their defaults, which would hide the run's values.
    reward: str | None = None  # type: ignore[assignment]
    chat_template: str | None = None  # type: ignore[assignment]
    chat_template_kwargs: str | None = None  # type: ignore[assignment]
    long_prompts: Literal["drop", "cut"] | None = None  # type: ignore[assignment]


@dataclass(kw_only=True)
class Settings(common.Args):
    """The settings of a run that only evaluates. It has no training data, so its steps' sizes are never read."""

    template_is_optional: bool  # a run's own evaluation sets are read as the run read them
    data: str = ""
    steps: int = 1
    prompts_per_step: int = 1
    group_size: int = 1
    minibatch_size: int = 1
    evaluation_flag = "--data"


class FrozenSetup(common.Setup):
    trains = False


_DEFAULTS: dict[str, Any] = {
    "eval_data": (),
    "eval_samples": 8,
    "eval_top_p": 1.0,
    **vars(RewardArgs()),
    **vars(PromptArgs()),
    "max_prompt_tokens": 1,
    "max_new_tokens": 1024,
    "max_turns": None,
    "temperature": 1.0,
    "seed": 0,
    "eval_seed": None,
    "compute_dtype": "auto",
}
_FLAG_NAMES = {"eval_data": "data", "eval_samples": "samples", "eval_top_p": "top_p"}


def settings_of_run(args: Args) -> dict[str, Any]:
    """Read the settings of the run that holds the model, with paths as they are now. They never name code to run."""
    run = saved_models.run_of(args.model)
    if not run and Path(args.model).expanduser().is_dir():  # such as model/ or best/
        run = saved_models.run_of(str(Path(args.model).expanduser().resolve().parent))
    if not run:
        return {}
    config = read_config(run)
    settings = config["settings"]
    is_built_in = re.fullmatch(rf"({'|'.join(BUILT_IN)})(:\w+)?", settings["reward"])
    common.require(
        args.reward or is_built_in,
        f"{run} was scored by a Python file, which runs only if you name it. If you trust it, add "
        + shlex.join(["--reward", reward_as_it_ran(run, config)]),
    )
    if args.data is None:
        settings["eval_data"] = resume.evaluation_files(run, config, "--data")
    for name in ("chat_template", "prompt_template", "response_template"):
        settings[name] = settings.get(name) and find_path(run, settings[name])
    if seconds := config.get("task", {}).get("code_seconds"):
        os.environ.setdefault(CODE_SECONDS, str(seconds))
    return {name: value for name, value in settings.items() if value is not None and name != "max_prompt_tokens"}


def sampling_settings(args: Args) -> common.Args:
    """Take each setting from its flag, else from the run, else the default."""
    model, of_run = saved_models.pin(args.model), settings_of_run(args)
    if args.seed is not None:
        of_run["eval_seed"] = None
    settings = {}
    for name, default in _DEFAULTS.items():
        given = getattr(args, _FLAG_NAMES.get(name, name))
        settings[name] = of_run.get(name, default) if given is None or given is False else given
    common.require(settings["eval_data"], "name the problems with --data")
    if settings["max_turns"] is None:  # so that it does not count as given
        del settings["max_turns"]
    return Settings(
        template_is_optional=args.prompt_template is None and args.data is None,
        model=model,
        out=str(args.out),
        eval_problems=args.problems,
        **{name: getattr(args, name) for name in vars(LaunchArgs())},
        **settings,
    )


def main(args: common.Args) -> None:
    out, writes = Path(args.out), os.environ.get("RANK", "0") == "0"
    if writes:
        common.require(not (out / "results.json").exists(), f"{out} holds an evaluation; choose another --out")
        with atomic.explaining_write_errors(out):
            out.mkdir(parents=True, exist_ok=True)
    setup = FrozenSetup(args)
    setup.monitor.stops_evaluations = False
    sampler = common.Sampler(setup)
    common.load_policy(setup, None)
    results: dict[str, Any] = {}
    responses = out / "responses.jsonl"
    setup.task.announce_evaluation()
    with sampler.awake():
        for name, groups in sampler.evaluation_sets():
            if writes:
                with atomic.explaining_write_errors(responses), responses.open("a" if results else "w") as file:
                    for problem, group in enumerate(groups):
                        for response in group:
                            print(json.dumps({"set": name, "problem": problem, **sampler.record(response)}), file=file)
            metrics = common.evaluation_metrics(groups)
            results[name] = {key: None if math.isnan(value) else value for key, value in metrics.items()}
            common.say(f"{name}: {progress.describe_evaluation(results[name])}")
    if writes:
        settings = {name: getattr(args, name) for name in ["model", "eval_problems", *_DEFAULTS]}
        with atomic.explaining_write_errors(out):
            atomic.replace_json(out / "results.json", {"settings": settings, "results": results})
    common.say(f"The responses are in {responses}")
    setup.ranks.gather(None)  # a rank that fails ends the job, so all wait until the results are written
    failed = ", ".join(name for name, metrics in results.items() if "failed" in metrics)
    common.require(not failed, f"--reward could not score all of {failed}, so its score is a range; see `error` there")


if __name__ == "__main__":
    words, sources = take_sources(command_line(), ["data"])
    common.launch(main, sampling_settings(replace(tyro.cli(Args, args=words), **sources)))  # type: ignore[arg-type]
