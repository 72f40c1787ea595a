"""Partial rollouts: the groups that wait between steps under --rollout-budget. See docs/rollouts.md.

A slice is one call of the engines, which gives each unfinished response up to the budget of new tokens. Every decision
rests on counts of tokens and groups, never on time, so such a run repeats exactly.
"""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from plain_rlvr.data.cells import Problem
from plain_rlvr.rollout.response import Group, from_plain, has_ended, to_plain

# Caps on new and on waiting groups, as multiples of the groups that a step needs. Without them, many groups would end
# at once, and then grow stale while they wait.
_MOST_BEGUN, _MOST_WAITING = 1.2, 4
# While fewer than _SMALL_SURPLUS × the wanted groups have ended, a step begins at least _STEADY_RATE × as many new
# ones. Otherwise steps would swing between mostly short and mostly long responses.
_SMALL_SURPLUS, _STEADY_RATE = 0.5, 0.9
_MARGIN = 0.2  # the share of extra groups to aim for, when few end in their first slice
_DECAY = 0.5  # how much a step's counts weigh in the next step


class Backlog:
    """The groups that are drawn and not yet returned, oldest first."""

    def __init__(self, prompts_per_step: int, max_staleness: int | None = None) -> None:
        self.groups: list[Group] = []
        self.is_new_step = False
        """Whether this step has yet to call `begin_step`. Its first draw does, so a step without one ages no group."""
        self._prompts_per_step, self._max_staleness = prompts_per_step, max_staleness
        self._recent = {"new": [1.0, 1.0], "continued": [1.0, 1.0]}  # [groups that ended in a slice, groups given one]
        self._taken = self._expected = 0  # how many groups this step has asked for, and how many the last one did
        self._due: list[Group] = []  # the unfinished groups that get the next slice

    def begin_step(self) -> int:
        """Age the finished groups, and make the others due for a slice. Return how many were dropped as too old."""
        for response in itertools.chain(*self.groups):
            response.stale_tokens = len(response.ids)
        for response in itertools.chain(*filter(has_ended, self.groups)):
            response.age += 1
        waiting = len(self.groups)
        if self._max_staleness is not None:
            self.groups = [group for group in self.groups if group[0].age <= self._max_staleness]
        self._due = [group for group in self.groups if not has_ended(group)]
        self._recent = {kind: [_DECAY * ended, _DECAY * tried] for kind, (ended, tried) in self._recent.items()}
        self._expected, self._taken = self._taken, 0
        self.is_new_step = False
        return waiting - len(self.groups)

    def take(
        self, count: int, draw: Callable[[int], list[Group]], sample: Callable[[list[Group]], None]
    ) -> list[Group]:
        """Remove and return the oldest `count` finished groups. `draw` begins groups, and `sample` runs a slice."""
        # A slice waits for its longest response, so a step's first call also samples what later ones will ask for.
        wanted = max(count, self._expected - self._taken)
        self._taken += count
        demand = max(wanted, self._prompts_per_step)
        most = min(_MOST_WAITING * demand, len(self.groups) + math.ceil(_MOST_BEGUN * demand))
        while (ended := sum(map(has_ended, self.groups))) < count or self._due:
            room = max(0, most - len(self.groups))
            new = self._to_draw(wanted - ended)
            if self._due and ended < _SMALL_SURPLUS * wanted:
                new = max(new, int(_STEADY_RATE * wanted))
            if not room and not self._due:  # no more may be begun, so the oldest go on at once
                self._due = [group for group in self.groups if not has_ended(group)][: wanted - ended]
            batches = {"continued": self._due, "new": draw(min(room, new))}
            self.groups, self._due = self.groups + batches["new"], []
            sample(batches["continued"] + batches["new"])
            for kind, groups in batches.items():
                self._recent[kind][0] += sum(map(has_ended, groups))
                self._recent[kind][1] += len(groups)
        oldest = [index for index, group in enumerate(self.groups) if has_ended(group)][:count]
        return [self.groups.pop(index) for index in reversed(oldest)][::-1]

    def _to_draw(self, missing: int) -> int:
        """Estimate how many new groups it takes, beside the due ones, for `missing` groups to end in the next slice."""
        # The recent share of new groups, and of continued ones, that ended in a slice.
        new_rate, due_rate = (max(ended, 1e-6) / max(tried, 1e-6) for ended, tried in self._recent.values())
        margin = _MARGIN * max(missing, 0) * (1 - new_rate)
        return max(0, math.ceil((missing + margin - due_rate * len(self._due)) / new_rate))

    def state_dict(self) -> dict[str, Any]:
        """Copy all that a checkpoint needs, as JSON values and tensors."""
        return {"groups": list(map(to_plain, self.groups)), "recent": copy.deepcopy(self._recent), "taken": self._taken}

    def load_state_dict(
        self, saved: dict[str, Any], problems: Sequence[Problem], encode: Callable[[Problem], list[int]], limit: int
    ) -> None:
        """Restore each saved group whose prompt one of `problems` still gives, even if that problem has moved."""
        prompts = [tuple(group["prompt_ids"].tolist()) for group in saved["groups"]]
        unmoved: dict[int, Problem] = {}  # by the group's number
        for number, group in enumerate(saved["groups"]):
            if group["problem"] < len(problems) and tuple(encode(problems[group["problem"]])) == prompts[number]:
                unmoved[number] = problems[group["problem"]]
        missing = {prompt for number, prompt in enumerate(prompts) if number not in unmoved}
        moved: dict[tuple[int, ...], Problem] = {}  # the first problem that gives each missing prompt
        for problem in itertools.takewhile(lambda _: len(moved) < len(missing), problems):
            if (prompt := tuple(encode(problem))) in missing:
                moved.setdefault(prompt, problem)
        self.groups, self._recent, self._taken = [], saved["recent"], saved["taken"]
        for number, group in enumerate(saved["groups"]):
            if found := unmoved.get(number) or moved.get(prompts[number]):
                self.groups.append(from_plain(group, found, limit))
