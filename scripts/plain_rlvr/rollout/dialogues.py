"""One engine's sampling loop, from turn to turn. Tools run while the engine samples, but their speed changes no token.

A response's next turn starts a fixed number of engine steps after its last turn ended. If the reply is not ready by
then, the engine waits. So the batches are the same in every run, and on all ranks of a tensor-parallel engine.
"""

import copy
from collections import ChainMap, deque
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from plain_rlvr.distributed.ranks import Sample
from plain_rlvr.rollout.response import Request, Response
from plain_rlvr.rollout.turns import Turns


class Queue(Protocol):
    """The requests that an engine is working on. Each ends at a stop token or at its limit."""

    delay: int
    """The steps between the end of a turn and the start of the next."""

    def __len__(self) -> int: ...
    def add(self, row: int, request: Request) -> None: ...
    def step(self) -> dict[int, Sample]:
        """Run one engine step, and return the samples that ended in it, by row. An interrupt drops all requests."""

    def gather(self, value: Any) -> list[Any]:
        """Collect `value` from each of the engine's ranks."""


class Dialogues:
    """Samples each response until it ends or has `goals[response]` tokens. It changes only its copies, `responses`.

    One of the engine's ranks gets a response's replies from its workers, and shares them: the one where `answers(row)`.
    """

    def __init__(
        self, queue: Queue, turns: Turns, goals: Mapping[Response, int], answers: Callable[[int], bool]
    ) -> None:
        self._queue, self._turns, self._goals, self._answers = queue, turns, list(goals.values()), answers
        self.responses = [copy.copy(response) for response in goals]
        self.replies: list[list[dict[str, Any]]] = [[] for _ in goals]
        """For each response, the arguments of its calls of `add_reply`."""
        self._step = 0
        self._waiting: deque[tuple[int, int, Callable[[], dict[str, Any]] | None]] = deque()  # due step, row, reply

    def run(self) -> None:
        for row in range(len(self.responses)):
            self._go_on(row)
        while self._queue or self._waiting:
            if not self._queue:  # an idle engine skips ahead
                self._step = self._waiting[0][0]
            if self._waiting and self._waiting[0][0] == self._step:
                self._take_due_replies()
            if self._queue:
                self._step += 1
                for row, sample in self._queue.step().items():
                    self._extend(row, sample)
                self._turns.poll()

    def _extend(self, row: int, sample: Sample) -> None:
        response = self.responses[row]
        ids, logprobs = map(torch.from_numpy, sample)
        count = self._turns.tokens_to_keep(response, ids)
        response.extend(ids[:count].int(), logprobs[:count].float())
        self._go_on(row)

    def _take_due_replies(self) -> None:
        due = []
        while self._waiting and self._waiting[0][0] == self._step:
            due.append(self._waiting.popleft())
        answered_here = {row: wait() for _, row, wait in due if wait}
        replies = ChainMap(*self._queue.gather(answered_here))
        for _, row, _ in due:
            self._add_reply(row, replies[row])

    def _add_reply(self, row: int, reply: dict[str, Any]) -> None:
        self.replies[row].append(reply | {"after": len(self.responses[row].ids)})
        self.responses[row].add_reply(**self.replies[row][-1])
        self._go_on(row)

    def _go_on(self, row: int) -> None:
        """Decide what happens next to a response: it gets a reply, ends, gets more tokens, or pauses at its goal."""
        response = self.responses[row]
        room = response.limit - response.length_with_replies
        budget = self._goals[row] - len(response.ids)
        if response.ended:
            self._turns.leave(response)
        elif self._turns.is_finished(response):
            if self._turns.needs_answer(response):
                wait = self._turns.ask(response) if self._answers(row) else None
                self._waiting.append((self._step + self._queue.delay, row, wait))
            else:
                self._add_reply(row, {})  # a reply without `ids` ends the response
        elif not room:
            self._add_reply(row, {"truncated": True})
        elif budget:
            self._queue.add(row, response.request(min(room, budget)))
        else:
            self._turns.leave(response)
