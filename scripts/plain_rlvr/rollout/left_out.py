"""The problems that are left out of training: those that cannot be scored, and those that evaluation repeats."""

from collections.abc import Sequence

from plain_rlvr.console import require, say
from plain_rlvr.data import overlap
from plain_rlvr.data.cells import Problem
from plain_rlvr.data.problems import Problems
from plain_rlvr.data.rows import RewardNeeds
from plain_rlvr.rewards.pool import Pool
from plain_rlvr.settings import Args


def choose(
    train: Problems, sets: dict[str, Problems], args: Args, pool: Pool, needs: RewardNeeds, launch: dict | None
) -> set[int]:
    """Return the ids to leave out of `train`, given the evaluation `sets` and the `launch` that this one resumes.

    A run that resumes with the same data, reward and --keep-overlap keeps its choice, and adds to it only for an
    evaluation set that is new to it. A run of a release that left nothing out goes on so.
    """
    settled: list[str] = []  # the fingerprints of the sets that the run has already chosen for
    task = launch.get("task", {}) if launch else {}
    if (
        launch
        and launch["contents"]["--data"] == train.fingerprint
        and task.get("digest", pool.spec.digest) == pool.spec.digest
        and launch["settings"].get("keep_overlap", False) == args.keep_overlap
    ):
        ids = set(task.get("left_out", ()))
        contents = [loaded.fingerprint for loaded in sets.values()]
        settled = list(task["eval_contents"].values()) if "left_out" in task else contents
    else:
        ids = set(unreadable(train.problems, args, pool, needs, "whose problems are left out of training"))
    for name, loaded in sets.items():
        repeated = overlap.repeats(train.problems, loaded.problems, needs.sees_row)
        is_meant = args.keep_overlap or loaded.origins <= train.origins
        if not is_meant and loaded.fingerprint not in settled:
            ids |= repeated
        if repeated:
            fate = "left out of training; --keep-overlap keeps them" if repeated <= ids else "trained on"
            say(f"  {len(repeated)} training problems also occur in {name}, and are {fate}")
    cause = f"every training problem also occurs in {args.evaluation_flag}"
    require(len(ids) < len(train.problems), f"{cause}; evaluate on other problems, or add --keep-overlap")
    return ids


def unreadable(asked: Sequence[Problem], args: Args, pool: Pool, needs: RewardNeeds, outcome: str) -> dict[int, str]:
    """Find the references that are missing or that the reward cannot read. Returns the reason for each, by index."""
    answers = [problem.answer for problem in asked]
    reasons = {index: f"unreadable reference: {cause}" for index, cause in pool.unreadable(answers).items()}
    for index, answer in enumerate(answers):
        if answer is None and needs.needs_answer and args.answer_key != "none":
            reasons[index] = "the row has no answer"
    if reasons:
        first = asked[min(reasons)]
        count = f"--reward {args.reward} cannot read {len(reasons)} of the reference answers"
        example = f"{str(first.answer)[:80]!r} in {first.source} ({reasons[min(reasons)]})"
        require(len(reasons) < len(asked), f"{count}, such as {example}; check --reward and --answer-key")
        say(f"  {count}, {outcome}. The first is {example}")
    return reasons
