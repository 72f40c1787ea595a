"""What a replay found and what it could not check, with the checks that follow the script's end."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from plain_rlvr import source_code
from plain_rlvr.console import say, user_error
from plain_rlvr.data.cells import Problem
from plain_rlvr.replay import comparison, plain, rescoring
from plain_rlvr.replay.comparison import Finding
from plain_rlvr.replay.rollouts import RolloutCheck
from plain_rlvr.replay.stand_ins import Replay
from plain_rlvr.rewards.pool import resolve
from plain_rlvr.rollout.response import from_plain
from plain_rlvr.storage import run_config


@dataclass
class Verdict:
    step: int
    findings: list[Finding] = field(default_factory=list)
    unchecked: dict[str, str] = field(default_factory=dict)
    """What was not checked, and why."""

    def add(self, findings: Iterable[Finding], prefix: str = "") -> None:
        self.findings += [replace(finding, stage=prefix + finding.stage) for finding in findings]

    def show(self) -> None:
        say("\n".join([*map(str, self.findings), *(f"not checked {x}: {why}" for x, why in self.unchecked.items())]))

    def conclude(self, how: str) -> None:
        """Show the findings, and end the program with an error if one of them fails."""
        self.show()
        if failed := [finding.stage for finding in self.findings if finding.fails]:
            hint = ". If the reward need not repeat, add --no-rescore" if failed[0].split()[-1] == "scores" else ""
            raise user_error(f"step {self.step} disagrees, first in: {failed[0]}{hint}")
        unjudged = sum(finding.limit is None for finding in self.findings)
        caveats = f" {unjudged} of its stages could not be judged." if unjudged else ""
        caveats += f" Not checked: {', '.join(self.unchecked)}." if self.unchecked else ""
        say(f"Step {self.step} agrees {how}.{caveats}")


def compare_update(replay: Replay, record: dict[str, Any], dtype: str) -> Iterable[Finding]:
    """Hold `record`, which was computed in `dtype`, to what `replay` made of the same step."""
    return comparison.stages(record, replay.found_step, comparison.LIMITS[dtype], replay.recorded.usual_norm)


def add_rollouts(verdict: Verdict, replay: Replay, check: RolloutCheck, rescores: bool, prefix: str = "") -> None:
    """Add what `check` found, and call the reward again on the responses that it was shown."""
    verdict.add(check.findings(), prefix)
    unchecked = dict(check.unchecked)
    if check.cases:
        differing = _rescore(replay, check.cases) if rescores else "--no-rescore was given"
        if isinstance(differing, str):
            unchecked["scores"] = differing
        else:
            verdict.add([comparison.count("scores", differing, len(check.cases))], prefix)
    verdict.unchecked |= {prefix + name: why for name, why in unchecked.items()}


def _rescore(replay: Replay, cases: list[rescoring.Case]) -> int | str:
    run, launch = replay.recorded.path, replay.span.launches[-1]
    if replay.run.task.turns.has_env:
        return "an Env gives them turn by turn"
    try:
        path, function = resolve(run_config.reward_as_it_ran(run, launch, f"source_history/{launch['source_version']}"))
    except SystemExit:
        return "the reward file is gone"
    say(f"Calling the reward again on {len(cases)} responses; --no-rescore skips that.")
    seconds = launch["task"].get("code_seconds")
    differing = rescoring.count_differing(
        path, function, cases, {run_config.CODE_SECONDS: str(seconds)} if seconds else {}
    )
    changed = run_config.differing(launch["project"], source_code.describe_project()["project"]) if differing else []
    uses_ours = not launch["reward_file"] or any(b"verif" in x for _, x in source_code.with_imports(path).values())
    if isinstance(differing, int) and uses_ours and any("verif" in name or "sandbox" in name for name in changed):
        return f"{differing} of {len(cases)} differ, but the built-in verifiers have changed since the run"
    return differing


def add_evaluation(verdict: Verdict, replay: Replay, rescores: bool) -> None:
    """Check the step's evaluation, if it had one. This gives the plain models the weights of the step's checkpoint."""
    step, logged = replay.span.last, replay.recorded.figures(replay.span.last)
    if not logged:
        return
    if not (recorded := replay.recorded.read_evaluation(step)):
        verdict.unchecked["evaluation"] = "its responses were not recorded"
        return
    launch, sets = recorded
    problems = _evaluation_problems(replay, launch)
    if problems is None:
        verdict.unchecked["evaluation's responses"] = "its data is gone or has changed, or a resume changed the run"
    elif checkpoint := replay.recorded.checkpoint(step):
        plain.load_checkpoint([replay.run.models["policy"]], checkpoint)
    else:
        verdict.unchecked["evaluation's tokens"] = "the step has no checkpoint"
    check = RolloutCheck(replay.reference, replay.run, launch)
    figures: dict[str, float] = {}
    for name, saved in sets.items():
        known = problems[name] if problems else ()
        groups = [from_plain(x, known[x["problem"]] if known else Problem("", None, {}), 0) for x in saved]
        figures |= {f"eval/{name}/{key}": x for key, x in replay.reference.evaluation_metrics(groups).items()}
        if known:
            asked = min(len(known), launch["settings"]["eval_problems"] or len(known))
            check.add_evaluated(groups, asked, has_weights=bool(checkpoint))
    add_rollouts(verdict, replay, check, rescores, "evaluation's ")
    names = logged.keys() | figures.keys()
    wrong = sum(
        name not in logged or name not in figures or not _is_same(logged[name], figures[name]) for name in names
    )
    verdict.add([comparison.count("evaluation's figures", wrong, len(names))])


def _evaluation_problems(replay: Replay, launch: dict[str, Any]) -> dict[str, Any] | None:
    """Read the evaluation sets again, if they still give the problems that `launch` had."""
    if not run_config.trains_alike(launch, replay.span.launches[-1]):
        return None
    sources = dict.fromkeys(run_config.evaluation_sources(replay.recorded.path, launch))
    try:
        loaded = {x.fingerprint: x.problems for x in map(replay.run.task.load_evaluation_set, sources)}
        return {name: loaded[fingerprint] for name, fingerprint in launch["task"]["eval_contents"].items()}
    except (SystemExit, KeyError):
        return None


def _is_same(logged: float | None, found: float) -> bool:
    return math.isnan(found) if logged is None else math.isclose(logged, found, rel_tol=1e-9, abs_tol=1e-9)
