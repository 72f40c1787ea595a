"""A run's evaluations: their metrics and examples, and what tells whether two of them can be compared."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from plain_rlvr import source_code
from plain_rlvr.distributed.metrics import Metrics
from plain_rlvr.rollout.response import Group
from plain_rlvr.rollout.task import Task
from plain_rlvr.settings import Args

_EXAMPLES = 3  # problems of each set in eval_samples.jsonl


class Evaluator(Protocol):
    """What a run asks of `common.Sampler`."""

    def awake(self) -> AbstractContextManager[None]: ...
    def evaluations(self) -> Iterator[tuple[str, list[Group], dict[str, float]]]: ...


def evaluate(sampler: Evaluator, task: Task, metrics: Metrics) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """The metrics of all evaluation sets, and a few of their responses as text."""
    scores: dict[str, float] = {}
    examples = []
    task.announce_evaluation()
    with sampler.awake():
        for name, groups, own in sampler.evaluations():
            scores |= {f"eval/{name}/{key}": value for key, value in own.items()}
            examples += [{"set": name, **task.as_text(group[0])} for group in groups[:_EXAMPLES]]
    for part in ("time/sync", "time/score"):
        metrics.take(part)
    return scores | {"time/eval": metrics.take("time/sample")}, examples


def fingerprint(args: Args, task: Task) -> str:
    """Hash what an evaluation's accuracy depends on. best/ stores the hash, so its recipe must stay."""
    digest = source_code.digest_json
    sets = []
    for problems in task.evaluation.values():
        sets.append([digest([task.encode(x, whole=True), x.answer, x.row]) for x in problems])
    sampling = [args.eval_top_p, args.temperature, args.max_new_tokens, args.max_turns]
    return digest([sorted(sets), task.spec.digest, sampling])
