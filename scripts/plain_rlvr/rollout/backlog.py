"""Partial rollouts: the groups that wait between steps under --rollout-budget. See docs/rollouts.md.

Every decision rests on counts of tokens and groups, never on time, so such a run repeats exactly.
"""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from plain_rlvr.data.cells import Problem
from plain_rlvr.rollout.response import Group, from_plain, has_ended, to_plain

# In units of the demand. Many groups begun at once would end at once, and then grow stale while they wait.
_MOST_BEGUN, _MOST_WAITING = 1.2, 4
# While less than _SMALL_SURPLUS of the wanted groups have ended, _STEADY_RATE of them are begun anyway. Otherwise steps
# would swing between mostly short and mostly long responses.
_SMALL_SURPLUS, _STEADY_RATE = 0.5, 0.9
_MARGIN = 0.2  # for the groups that will not end in their first slice
_DECAY = 0.5  # how much a step's counts weigh in the next step


class Backlog:
    """The groups that are drawn and not yet returned, oldest first."""

    def __init__(self, prompts_per_step: int, max_staleness: int | None = None) -> None:
        self.groups: list[Group] = []
        self.is_new_step = False
        """Whether a step has begun, and has not yet called `begin_step`. A step that draws nothing ages nothing."""
        self._prompts_per_step, self._max_staleness = prompts_per_step, max_staleness
        self._recent = {"new": [1.0, 1.0], "continued": [1.0, 1.0]}  # how many groups ended in a slice, out of how many
        self._taken = self._expected = 0  # groups, in this step and in the one before
        self._due: list[Group] = []

    def begin_step(self) -> int:
        """Make every unfinished group due for a slice. Returns how many groups were dropped for their age."""
        for response in itertools.chain(*self.groups):
            response.stale_tokens = len(response.ids)
        for response in itertools.chain(*filter(has_ended, self.groups)):
            response.age += 1
        waiting = len(self.groups)
        if self._max_staleness is not None:
            self.groups = [group for group in self.groups if group[0].age <= self._max_staleness]
        self._due = [group for group in self.groups if not has_ended(group)]
        self._recent = {kind: [_DECAY * ended, _DECAY * tried] for kind, (ended, tried) in self._recent.items()}
        self._expected, self._taken, self.is_new_step = self._taken, 0, False
        return waiting - len(self.groups)

    def take(
        self, count: int, draw: Callable[[int], list[Group]], sample: Callable[[list[Group]], None]
    ) -> list[Group]:
        """The oldest `count` groups that have ended. `draw` begins new groups, and `sample` gives groups a slice.

        The demand is the number of groups that a call samples for, and at least --prompts-per-step.
        """
        # Each round waits for its longest response, so the first also samples what later calls will probably ask for.
        wanted = max(count, self._expected - self._taken)
        self._taken += count
        demand = max(wanted, self._prompts_per_step)
        most = min(_MOST_WAITING * demand, len(self.groups) + math.ceil(_MOST_BEGUN * demand))
        while (ended := sum(map(has_ended, self.groups))) < count or self._due:
            room, new = max(0, most - len(self.groups)), self._to_draw(wanted - ended)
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
        """Enough new groups that one more slice will probably do, with a margin that is 0 if all end in one slice."""
        new, continued = (max(ended, 1e-6) / max(tried, 1e-6) for ended, tried in self._recent.values())
        margin = _MARGIN * max(missing, 0) * (1 - new)
        return max(0, math.ceil((missing + margin - continued * len(self._due)) / new))

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that a checkpoint needs, as JSON values and tensors."""
        return {"groups": list(map(to_plain, self.groups)), "recent": copy.deepcopy(self._recent), "taken": self._taken}

    def load_state_dict(
        self, saved: dict[str, Any], problems: Sequence[Problem], encode: Callable[[Problem], list[int]], limit: int
    ) -> None:
        """Take up the saved groups whose prompts the data still gives, wherever their problems now stand in it."""
        prompts = [tuple(group["prompt_ids"].tolist()) for group in saved["groups"]]
        found: dict[int, Problem] = {}
        for number, group in enumerate(saved["groups"]):
            if group["problem"] < len(problems) and tuple(encode(problems[group["problem"]])) == prompts[number]:
                found[number] = problems[group["problem"]]
        moved = {prompt for number, prompt in enumerate(prompts) if number not in found}
        first_with: dict[tuple[int, ...], Problem] = {}
        for problem in itertools.takewhile(lambda _: len(first_with) < len(moved), problems):
            if (prompt := tuple(encode(problem))) in moved:
                first_with.setdefault(prompt, problem)
        self.groups, self._recent, self._taken = [], saved["recent"], saved["taken"]
        for number, group in enumerate(saved["groups"]):
            if own := found.get(number) or first_with.get(prompts[number]):
                self.groups.append(from_plain(group, own, limit))
