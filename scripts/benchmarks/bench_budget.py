"""SIMULATE the time of a DAPO step at 32B on 128 H100s, with and without --rollout-budget. Nothing here needs a GPU.

    python scripts/benchmarks/bench_budget.py --kept 0.3 --budget 10240

The scheduling is the product's own: dapo.dynamic_sampling, Backlog and packing.requests_by_engine. The response
lengths, the engines and the time of training are models, whose assumptions are in `draw_lengths` and the constants.
"""

import itertools
import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import tyro

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # this checkout, whichever one is installed
import common
import dapo
from plain_rlvr.model import packing
from plain_rlvr.rollout.backlog import Backlog

_GROUPS, _GROUP_SIZE, _PROMPT, _LIMIT = 512, 16, 150, 20_480
_PARAMETERS, _LAYERS, _HIDDEN, _TOKEN_BYTES = 32.76e9, 64, 5120, 2**18  # Qwen2.5-32B, and a token's keys and values
_GPUS, _GPUS_PER_ENGINE, _FLOPS, _BANDWIDTH = 128, 4, 989e12, 3.35e12
_ENGINE_FLOPS, _ENGINE_BANDWIDTH = 0.5 * _GPUS_PER_ENGINE * _FLOPS, 0.75 * _GPUS_PER_ENGINE * _BANDWIDTH
_CACHED_TOKENS, _MOST_RUNNING = int(46.5 * 2**30 * _GPUS_PER_ENGINE / _TOKEN_BYTES), 256
_DECODE_OVERHEAD_SECONDS, _WAKE_SECONDS, _TRAINING_MFU = 0.003, 15, 0.35


@dataclass
class Args:
    """Simulate three schedules, and print their seconds per step."""

    kept: float = 0.3
    """The share of groups that dynamic sampling keeps."""
    budget: int = 10_240
    """The --rollout-budget of the third schedule."""
    steps: int = 20
    """Steps to average over."""
    warmup_steps: int = 8
    """Steps before those, in which the schedule settles."""
    seed: int = 0
    """Seeds the lengths, and which groups are kept."""


def draw_lengths(rng: np.random.Generator, groups: int) -> np.ndarray:
    """Draw log-normal lengths [P, G] with median 3,500 and sigma 0.9. A group shares half of the variance."""
    noise = (rng.normal(size=(groups, 1)) + rng.normal(size=(groups, _GROUP_SIZE))) / 2**0.5
    return (3500 * np.exp(0.9 * noise)).clip(1, _LIMIT).astype(int)


def forward_flops(tokens: Any) -> Any:
    """Count the FLOPs of the linear layers and of attention, for one sequence of `tokens` tokens."""
    return 2 * _PARAMETERS * tokens + 2 * _LAYERS * _HIDDEN * tokens**2


def decode_seconds(running: int, cached: float) -> float:
    """Time one token for each running request: reading the weights and the `cached` tokens, or computing if slower."""
    reading = (2 * _PARAMETERS + cached * _TOKEN_BYTES) / _ENGINE_BANDWIDTH
    return _DECODE_OVERHEAD_SECONDS + max(reading, running * 2 * _PARAMETERS / _ENGINE_FLOPS)


def engine_seconds(requests: list[tuple[int, int]]) -> float:
    """Time one engine on `requests` given as (tokens of context, tokens at the end), with no prefix cache.

    As in vLLM, requests start in order while they fit, and a full cache preempts the newest, which is prefilled again.
    """
    queue, running, seconds = deque(requests), np.zeros((0, 2), dtype=np.int64), 0.0
    while queue or len(running):
        count, cached = len(running), int(running[:, 0].sum())
        if queue and count < _MOST_RUNNING and cached + queue[0][0] + count < _CACHED_TOKENS:
            seconds += forward_flops(queue[0][0]) / _ENGINE_FLOPS
            running = np.concatenate([running, [queue.popleft()]])
        elif decodes := min(int((running[:, 1] - running[:, 0]).min()), (_CACHED_TOKENS - cached) // count):
            seconds += decodes * decode_seconds(count, cached + count * decodes / 2)
            running[:, 0] += decodes
            running = running[running[:, 0] < running[:, 1]]
        else:
            queue.appendleft(tuple(running[-1].tolist()))
            running = running[:-1]
    return seconds


class SimulatedSampler:
    """Stands in for common.Sampler. A response's `ids` are a range, and `length` is where it will end."""

    def __init__(self, args: Args, budget: int, in_blocks: bool) -> None:
        self._kept, self._budget, self._in_blocks = args.kept, budget, in_blocks
        self._rng = np.random.default_rng(args.seed)
        self._backlog = Backlog(_GROUPS)
        self.rounds: list[list[tuple[int, int]]] = []

    def begin_step(self) -> None:
        self.rounds = []
        if self._budget < _LIMIT:
            self._backlog.begin_step()

    def rollout(self, prompts: int) -> list[Any]:
        return self._backlog.take(prompts, self._draw, self._sample)

    def seconds(self) -> float:
        """Add up this step's sampling time. A round ends when its last engine does."""
        total, engines = 0.0, _GPUS // _GPUS_PER_ENGINE
        for requests in self.rounds:
            shares: list[Any] = packing.requests_by_engine([_PROMPT] * len(requests), _LIMIT, engines)
            if self._in_blocks:
                shares = np.array_split(range(len(requests)), engines)
            total += max(engine_seconds([requests[index] for index in share]) for share in shares)
        return total

    def _draw(self, count: int) -> list[Any]:
        groups = []
        for _ in range(count):
            (lengths,) = draw_lengths(self._rng, 1).tolist()
            unstarted = {"ids": range(0), "ended": False, "correct": 0, "stale_tokens": 0, "age": 0}
            groups.append([SimpleNamespace(length=length, **unstarted) for length in lengths])
            groups[-1][0].correct = self._rng.random() < self._kept
        return groups

    def _sample(self, groups: list[Any]) -> None:
        self.rounds.append([])
        for response in itertools.chain(*groups):
            if not response.ended:
                start = len(response.ids)
                response.ids = range(min(start + self._budget, response.length))
                response.ended = len(response.ids) == response.length
                self.rounds[-1].append((_PROMPT + start, _PROMPT + len(response.ids)))


def simulate(args: Args, budget: int, in_blocks: bool = False) -> tuple[float, ...]:
    """Return the mean over steps of seconds, of sampling rounds, and of the share of trained tokens that are stale."""
    sampler: Any = SimulatedSampler(args, budget, in_blocks)
    run: Any = SimpleNamespace(state={}, log=lambda *_: None, count=lambda *_: None)
    steps = []
    for step in range(-args.warmup_steps, args.steps):
        sampler.begin_step()
        groups = dapo.dynamic_sampling(dapo.Args(prompts_per_step=_GROUPS), run, sampler)
        if step >= 0:
            lengths = np.array([len(response.ids) for response in itertools.chain(*groups)], float)
            stale = sum(response.stale_tokens for response in itertools.chain(*groups))
            # Old log-probs and the update's forward pass cost one unit each, and the backward pass two.
            training = 4 * forward_flops(_PROMPT + lengths).sum() / (_GPUS * _FLOPS * _TRAINING_MFU)
            seconds = _WAKE_SECONDS + sampler.seconds() + training
            steps.append((seconds, len(sampler.rounds), stale / lengths.sum()))
    return tuple(np.mean(steps, axis=0))


def main(args: Args) -> None:
    common.require(0 < args.kept <= 1, "--kept must be above 0 and at most 1")
    common.require(min(args.budget, args.steps) > 0, "--budget and --steps must be at least 1")
    print(f"SIMULATED: Qwen2.5-32B on {_GPUS} H100s, {args.kept:.0%} of groups kept")
    baseline = 0.0
    for name, budget, in_blocks in [
        ("each engine takes a block of requests", _LIMIT, True),
        ("requests go round-robin", _LIMIT, False),
        (f"round-robin, --rollout-budget {args.budget}", args.budget, False),
    ]:
        seconds, rounds, stale = simulate(args, budget, in_blocks)
        baseline = baseline or seconds
        speedup = baseline / seconds
        print(f"{name:<40}{seconds:6.0f} s {speedup:5.2f}x {rounds:5.2f} rounds {stale:4.0%} stale", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args))
