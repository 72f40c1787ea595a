"""A run's evaluations: their metrics and examples, and what tells whether two of them can be compared."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from plain_rlvr.distributed.metrics import Metrics
from plain_rlvr.rollout.response import Group
from plain_rlvr.rollout.task import Task
from plain_rlvr.settings import Args
from plain_rlvr.source_code import digest_json

_EXAMPLES = 3  # problems of each set in eval_samples.jsonl


class Evaluator(Protocol):
    """What a run asks of `common.Sampler`."""

    def awake(self) -> AbstractContextManager[None]: ...
    def evaluations(self) -> Iterator[tuple[str, list[Group], dict[str, float]]]: ...


def evaluate(sampler: Evaluator, task: Task, metrics: Metrics) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics of all evaluation sets, and a few of their responses as text."""
    scores: dict[str, float] = {}
    examples = []
    task.announce_evaluation()
    with sampler.awake():
        for name, groups, of_set in sampler.evaluations():
            scores |= {f"eval/{name}/{key}": value for key, value in of_set.items()}
            examples += [{"set": name, **task.as_text(group[0])} for group in groups[:_EXAMPLES]]
    for part in ("time/sync", "time/score"):  # or they would count towards the next step
        metrics.take(part)
    return scores | {"time/eval": metrics.take("time/sample")}, examples


def is_among(metrics: dict[str, float]) -> bool:
    """Tell whether a step's metrics include an evaluation."""
    return "time/eval" in metrics


def fingerprint(args: Args, task: Task) -> str:
    """Hash what an evaluation's accuracy depends on. best/ stores the hash, so its recipe must stay."""
    sets = []
    for problems in task.evaluation.values():
        contents = ([task.encode(problem, whole=True), problem.answer, problem.row] for problem in problems)
        sets.append(list(map(digest_json, contents)))
    sampling = [args.eval_top_p, args.temperature, args.max_new_tokens, args.max_turns]
    return digest_json([sorted(sets), task.spec.digest, sampling])
