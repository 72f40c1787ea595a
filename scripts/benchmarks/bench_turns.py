"""SIMULATE the time to sample dialogues with tools at 32B on 128 H100s, for several values of --reply-delay.

    python scripts/benchmarks/bench_turns.py --tool-seconds 1 --turn-tokens 300

The loop over turns is the product's own. The engine is that of bench_budget.py, but with free prefill and a cache that
never fills. The lengths of turns and the times of tools are log-normal, and reward workers never run short.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tyro

from bench_budget import decode_seconds
from plain_rlvr.distributed.ranks import Sample
from plain_rlvr.rollout.dialogues import Dialogues
from plain_rlvr.rollout.response import NO_IDS, Request, Response, new_group

_ENGINES, _EPISODES, _MOST_TURNS, _REPLY = 32, 256, 10, 100
_TURN_SIGMA, _LONGEST_TURN, _TOOL_SIGMA, _SLOWEST_TOOL = 0.9, 4096, 1.0, 30

Episode = list[tuple[int, float]]
"""For each turn, its tokens and the seconds of the tool that answers it. Nothing answers the last."""


@dataclass
class Args:
    """Simulate one rollout in rounds and with each delay, with slow tools and with tools that answer at once."""

    delays: tuple[int, ...] = (0, 128, 256, 512, 1024)
    """The values of --reply-delay."""
    tool_seconds: float = 1.0
    """The median time of a slow tool."""
    turn_tokens: int = 300
    """The median length of a turn."""
    seed: int = 0
    """Seeds the episodes."""


class Simulation:
    """Stands in for one engine's queue and for `Turns`, on one clock. A response's seed is its episode's number."""

    def __init__(self, episodes: list[Episode], delay: int) -> None:
        self._episodes, self.delay, self.clock = episodes, delay, 0.0
        self._step = self._running = self._cached = 0
        self._turns = [iter(episode) for episode in episodes]
        self._ending: dict[int, list[tuple[int, int, int]]] = defaultdict(list)  # by step: row, context, new tokens

    def __len__(self) -> int:
        return self._running

    def add(self, row: int, request: Request) -> None:
        tokens, _ = next(self._turns[row])
        self._ending[self._step + tokens].append((row, len(request.context), tokens))
        self._running, self._cached = self._running + 1, self._cached + len(request.context)

    def step(self) -> dict[int, Sample]:
        self.clock += decode_seconds(self._running, self._cached)
        self._step += 1
        ended = self._ending.pop(self._step, [])
        self._cached += self._running - sum(context + tokens for _, context, tokens in ended)
        self._running -= len(ended)
        return {row: (np.zeros(tokens), np.zeros(tokens)) for row, _, tokens in ended}

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def tokens_to_keep(self, response: Response, ids: Any) -> int:
        return len(ids)

    def is_finished(self, response: Response) -> bool:
        return response.turn_lengths[-1] > 0

    def needs_answer(self, response: Response) -> bool:
        return response.turns < len(self._episodes[response.seed])

    def ask(self, response: Response) -> Callable[[], dict[str, Any]]:
        ready = self.clock + self._episodes[response.seed][response.turns - 1][1]

        def wait() -> dict[str, Any]:
            self.clock = max(self.clock, ready)
            return {"ids": [0] * _REPLY}

        return wait

    def poll(self) -> None: ...
    def leave(self, response: Response) -> None: ...


def without_a_barrier(episodes: list[Episode], delay: int) -> float:
    """Time one engine that runs the product's loop over turns."""
    simulation: Any = Simulation(episodes, delay)
    responses = new_group(simulation, NO_IDS, list(range(len(episodes))), limit=2**30)
    Dialogues(simulation, simulation, dict.fromkeys(responses, 2**30), answers=lambda row: True).run()
    return simulation.clock


def _turn_seconds(episodes: list[Episode], turn: int) -> float:
    running = [episode for episode in episodes if turn < len(episode)]
    new = np.array([episode[turn][0] for episode in running], int)
    context = np.array([sum(tokens + _REPLY for tokens, _ in episode[:turn]) for episode in running], int)
    return sum(decode_seconds((new > t).sum(), (context + t)[new > t].sum()) for t in range(new.max(initial=0)))


def in_rounds(engines: list[list[Episode]]) -> float:
    """Time a rollout in which every turn waits for the slowest engine, and then for the slowest tool."""
    seconds = 0.0
    for turn in range(_MOST_TURNS):
        seconds += max(_turn_seconds(episodes, turn) for episodes in engines)
        answered = [episode for episode in sum(engines, []) if turn + 1 < len(episode)]
        seconds += max((episode[turn][1] for episode in answered), default=0)
    return seconds


def draw_episodes(args: Args, tool_seconds: float) -> list[list[Episode]]:
    """Draw each engine's episodes."""
    rng, shape = np.random.default_rng(args.seed), (_ENGINES, _EPISODES, _MOST_TURNS)
    lengths = (args.turn_tokens * np.exp(_TURN_SIGMA * rng.normal(size=shape))).clip(1, _LONGEST_TURN).astype(int)
    tools = (tool_seconds * np.exp(_TOOL_SIGMA * rng.normal(size=shape))).clip(max=_SLOWEST_TOOL)
    turns = rng.integers(1, _MOST_TURNS + 1, shape[:2])
    return [
        [list(zip(lengths[e, n].tolist(), tools[e, n].tolist(), strict=True))[: turns[e, n]] for n in range(_EPISODES)]
        for e in range(_ENGINES)
    ]


def main(args: Args) -> None:
    print(f"SIMULATED: Qwen2.5-32B on {_ENGINES} engines of 4 H100s, each with {_EPISODES} episodes")
    for tool_seconds in (args.tool_seconds, 0):
        engines = draw_episodes(args, tool_seconds)
        baseline = in_rounds(engines)
        print(f"Tools of {tool_seconds:g} s\n  {'in rounds':<22}{baseline:6.0f} s  1.00x")
        for delay in args.delays:
            seconds = max(without_a_barrier(episodes, delay) for episodes in engines)
            print(f"  --reply-delay {delay:<8}{seconds:6.0f} s {baseline / seconds:5.2f}x", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args))
