"""Which answers vote together in maj@k: those that the reward finds equal, such as 1/2 and 0.5, right or wrong."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

from plain_rlvr.rollout.response import Group, Response

Accepts = Callable[[Sequence[tuple[Response, Response]]], list[bool]]
"""For each pair, whether the reward finds the first response right when the second one's answer is the reference."""


def cast(group: Group, accepts: Accepts) -> list[str | None]:
    """Give each response its vote: the group's first spelling of its answer, or None if it has no answer."""
    voters = [response for response in group if response.extracted is not None]
    first_with: dict[str | None, Response] = {}
    for response in voters:
        first_with.setdefault(response.extracted, response)
    right = [response for response in first_with.values() if response.correct == 1]
    wrong = [response for response in first_with.values() if response.correct != 1]
    # A reward that accepts a right response against a wrong answer ignores its reference, as a puzzle's checker does.
    if not _is_close(voters) or accepts([(right[0], wrong[0])])[0]:
        return [response.extracted for response in group]

    pairs = [*itertools.combinations(right, 2), *itertools.combinations(wrong, 2)]
    votes: dict[str | None, str | None] = {}
    for (earlier, later), is_equal in zip(pairs, accepts([pair[::-1] for pair in pairs]), strict=True):
        if is_equal:
            votes.setdefault(later.extracted, votes.get(earlier.extracted, earlier.extracted))
    return [votes.get(response.extracted, response.extracted) for response in group]


def _is_close(voters: list[Response]) -> bool:
    """Whether joining spellings could change the verdict. It cannot if one spelling outvotes the whole other side."""
    is_right = {response.extracted: response.correct == 1 for response in reversed(voters)}
    right = Counter(response.extracted for response in voters if is_right[response.extracted])
    wrong = Counter(response.extracted for response in voters if not is_right[response.extracted])
    return bool(right and wrong) and max(right.values()) <= wrong.total() and max(wrong.values()) <= right.total()
