"""Train one step of a run again on its recorded rollouts, and say whether the result agrees. See docs/replay.md.

    python scripts/replay.py RUN [--step N] [--reference]

It executes the run's own script, so use it only on runs whose code you trust. It never changes RUN. The exit status is
0 only if the step agrees.
"""

import argparse
import contextlib
import os
import runpy
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from plain_rlvr import COMMANDS, settings, source_code, use_own_scripts
from plain_rlvr.console import require, say, user_error, warn
from plain_rlvr.distributed import devices, launch, machine
from plain_rlvr.replay.replayable import RecordedRun
from plain_rlvr.replay.stand_ins import Finished, RecordedSampler, Replay, ReplayRun
from plain_rlvr.storage import run_config, run_folder

use_own_scripts()
import common

_BORROWED = "Args require require_nonnegative say warn LossAgg Problem Response Setup"


def _stand_in(replay: Replay) -> ModuleType:
    """Make what the script gets for `import common`. On the reference, it holds none of `common`'s numerical part."""
    if replay.reference:
        names = {name: getattr(common, name) for name in _BORROWED.split()}
        names |= {name: getattr(replay.reference, name) for name in replay.reference.__all__}
    else:
        names = {name: getattr(common, name) for name in common.__all__}
    names["Run"] = type("Run", (ReplayRun,), {"replay": replay})
    names["Sampler"] = RecordedSampler
    names["launch"] = lambda main, args: main(args)
    names["parse_args"] = settings.parse_args  # which takes no settings from the run's later launches
    module = ModuleType("common")
    vars(module).update(names)
    return module


def _run_script(replay: Replay) -> None:
    """Run the script of the launch that made the step, with that launch's flags, folder and threads."""
    run, config = replay.recorded.path, replay.span.launches[-1]
    source = run / "source_history" / config["source_version"]
    script = source / config["script"]
    require(script.is_file(), f"{script} is missing, so no step of its launch can be replayed")
    if source_code.digest(script.read_bytes()) != config["source"][config["script"]]:
        warn(f"{script} has been edited since it ran")
    torch.set_num_threads(config["threads"])
    argv = [str(script), *run_config.flags_to_repeat(config)]
    folder = run_config.find_path(run, config["cwd"])
    with (
        contextlib.chdir(folder if os.path.isdir(folder) else "."),
        mock.patch.multiple(sys, argv=argv, path=[str(source), *sys.path], dont_write_bytecode=True),
    ):
        modules, sys.modules["common"] = set(sys.modules), _stand_in(replay)
        try:
            runpy.run_path(str(script), run_name="__main__")
        except Finished:
            return
        except SystemExit as error:
            if error.code:
                raise
        finally:
            sys.modules["common"] = common
            for name in sys.modules.keys() - modules:  # the script's own modules hold on to the stand-in
                if str(getattr(sys.modules[name], "__file__", "")).startswith(str(source)):
                    del sys.modules[name]
    raise user_error(f"the script ended before step {replay.span.last}")


def _why_bits_may_differ(launches: list[dict[str, Any]]) -> str | None:
    """Name the first reason why the steps of these launches need not repeat bit for bit on this machine."""
    here, now = machine.describe(), source_code.describe_project()
    on_gpus = [config for config in launches if here["gpu"] or config["machine"]["gpu"]]
    if any(config["machine"]["cpu"] != here["cpu"] for config in launches):
        return "the run was made on another kind of CPU"
    if not all(config["settings"].get("deterministic") for config in on_gpus):
        return "a GPU needs --deterministic to repeat its bits"
    if any(config["machine"] != here for config in on_gpus):
        return "the run had another GPU, driver or environment"
    if on_gpus and os.getenv("VLLM_BATCH_INVARIANT") == "1":
        return "a replay lacks vLLM's batch-invariant kernels"
    if {"ranks", "threads", "layout"} & set(run_config.varying(launches)):
        return "the steps before it had other ranks, threads or memory settings"
    if {"project", "versions"} & set(run_config.varying([now, *launches])):
        return "the project or a library has changed"
    return None


def _replay(replay: Replay) -> None:
    """Replay with the run's machinery, and say whether the step agrees. Each of its ranks calls this."""
    _run_script(replay)
    step, unequal = replay.span.last, replay.unequal_steps
    if replay.saves:
        if unequal:
            obstacle = f"the weights after step {unequal[0]} do not repeat bit for bit here"
            replay.recorded.refuse(step + 1, f"{obstacle}, and --reference needs them", from_checkpoints=True)
    elif not unequal and not any(finding.fails for finding in replay.findings):
        say(f"Step {step} agrees bit for bit: the weights' digest is {replay.recorded.digests[step]['weights']}.")
    elif reason := _why_bits_may_differ(replay.span.launches):
        _report(replay, f"within rounding, which is all that can be asked since {reason}")
    else:
        say("\n".join(map(str, replay.findings)))
        cause = f"the weights' digest differs after step {unequal[0]}" if unequal else "see above"
        raise user_error(f"step {step} disagrees, though it should repeat bit for bit here: {cause}")


def _replay_on_ranks(replay: Replay) -> None:
    ranks, gpus = replay.span.launches[-1]["ranks"], devices.gpu_count()
    if ranks == int(os.getenv("WORLD_SIZE", 1)):
        return _replay(replay)
    require("WORLD_SIZE" not in os.environ, f"the step was made by {ranks} ranks; start as many")
    require(not gpus or ranks <= gpus, f"the step was made by {ranks} ranks, and {gpus} GPUs are visible")
    words = [__file__, str(replay.recorded.path), "--step", str(replay.span.last)]
    if replay.saves:
        words += ["--save-to", str(replay.scratch)]
    if status := launch.run(ranks, words):
        raise SystemExit(status)


def _check_against_reference(replay: Replay) -> None:
    reference = ModuleType("reference")  # by its path, since a user may have a module of that name
    vars(reference).update(runpy.run_path(str(COMMANDS / "reference.py")))
    require(int(os.getenv("WORLD_SIZE", 1)) == 1, "--reference runs in one process; start it without torchrun")
    span, before = replay.span, replay.span.last - 1
    if span.start < before:
        _replay_on_ranks(Replay(replay.recorded, replace(span, last=before), replay.scratch, saves=True))
        span = replace(span, start=before, checkpoint=run_folder.checkpoint_path(replay.scratch, before))
    replay = Replay(replay.recorded, span, replay.scratch, reference)
    _run_script(replay)
    _report(replay, "with the plain reference, within rounding")


def _report(replay: Replay, how: str) -> None:
    say("\n".join(map(str, replay.findings)))
    failed = [finding.stage for finding in replay.findings if finding.fails]
    if failed:
        raise user_error(f"step {replay.span.last} disagrees, first in: {failed[0]}")
    unjudged = sum(finding.limit is None for finding in replay.findings)
    caveat = f" {unjudged} of its stages could not be judged." if unjudged else ""
    say(f"Step {replay.span.last} agrees {how}.{caveat}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("--step", type=int, help="by default the last")
    parser.add_argument("--reference", action="store_true", help="run the script on reference.py in place of common")
    parser.add_argument("--save-to", type=Path, help=argparse.SUPPRESS)  # how ranks hand a state to --reference
    args = parser.parse_args(argv)
    with launch.as_rank(), tempfile.TemporaryDirectory() as scratch:
        recorded = RecordedRun(args.run)
        span = recorded.span(max(recorded.digests) if args.step is None else args.step)
        replay = Replay(recorded, span, args.save_to or Path(scratch), saves=bool(args.save_to))
        if args.reference:
            _check_against_reference(replay)
        else:
            _replay_on_ranks(replay)


if __name__ == "__main__":
    main()
