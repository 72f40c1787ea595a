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
    """What the script gets for `import common`. On the reference, it holds none of the numerical part of `common`."""
    module, plain = ModuleType("common"), replay.reference
    vars(module).update({name: getattr(common, name) for name in (_BORROWED.split() if plain else common.__all__)})
    vars(module).update({name: getattr(plain, name) for name in (plain.__all__ if plain else ())})
    run_class = type("Run", (ReplayRun,), {"replay": replay})
    vars(module).update(Run=run_class, Sampler=RecordedSampler, launch=lambda main, args: main(args))
    vars(module).update(parse_args=settings.parse_args)  # which takes no settings from the run's later launches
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
    argv, folder = [str(script), *run_config.flags_to_repeat(config)], run_config.find_path(run, config["cwd"])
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
    now, last, here = source_code.describe_project(), launches[-1], machine.describe()
    on_gpus = [x for x in launches if here["gpu"] or x["machine"]["gpu"]]
    reasons = {
        "the run was made on another kind of CPU": any(x["machine"]["cpu"] != here["cpu"] for x in launches),
        "a GPU needs --deterministic to repeat its bits": any(not x["settings"].get("deterministic") for x in on_gpus),
        "the run had another GPU, driver or environment": any(x["machine"] != here for x in on_gpus),
        "a replay lacks vLLM's batch-invariant kernels": on_gpus and os.getenv("VLLM_BATCH_INVARIANT") == "1",
        "the steps before it had other ranks, threads or memory settings": any(
            x[key] != last[key] for x in launches for key in ("ranks", "threads", "layout")
        ),
        "the project or a library has changed": any(
            x[key] != now[key] for x in launches for key in ("project", "versions")
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _replay(replay: Replay) -> None:
    """With the run's own machinery, on all of its ranks."""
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
    if status := launch.run(ranks, words + ["--save-to", str(replay.scratch)] * replay.saves):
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
    require(not failed, f"step {replay.span.last} disagrees, first in: {''.join(failed[:1])}")
    unjudged = sum(finding.limit is None for finding in replay.findings)
    say(f"Step {replay.span.last} agrees {how}." + f" {unjudged} of its stages could not be judged." * bool(unjudged))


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
