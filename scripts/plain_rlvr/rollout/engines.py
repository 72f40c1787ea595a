"""The engines of all ranks, used as one. Every rank makes the same calls, and gets all of the results."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch

from plain_rlvr.console import require, warn
from plain_rlvr.data.cells import Problem
from plain_rlvr.distributed.metrics import Metrics
from plain_rlvr.distributed.ranks import Ranks, Sample
from plain_rlvr.model import packing
from plain_rlvr.model.memory_plan import Plan
from plain_rlvr.model.model import Model, offloaded
from plain_rlvr.rewards.worker import Result
from plain_rlvr.rollout import votes
from plain_rlvr.rollout.dialogues import Dialogues
from plain_rlvr.rollout.options import SamplingOptions
from plain_rlvr.rollout.response import Decoding, Group, Response
from plain_rlvr.rollout.task import Task
from plain_rlvr.rollout.torch_engine import TorchEngine
from plain_rlvr.rollout.vllm_engine import VllmEngine
from plain_rlvr.settings import Args

_CHECKED_SLICES = 8  # at least, under a budget, where one slice may have too few tokens to judge by


class Engines:
    """Shares requests out over the ranks, and checks that the engines had the policy's weights."""

    def __init__(
        self,
        args: Args,
        plan: Plan,
        ranks: Ranks,
        metrics: Metrics,
        *,
        models: Mapping[str, Model],
        task: Task,
        interrupted: threading.Event,
        stop: Callable[[str], NoReturn],
    ) -> None:
        self._args, self._plan, self._ranks, self._metrics = args, plan, ranks, metrics
        self._models, self._task, self._interrupted, self._stop = models, task, interrupted, stop
        self._count = ranks.actors // plan.tensor_parallel
        self.logprob_gap: float | None = None
        """Between the engines and the policy, if the engines sampled for training while they were last awake."""
        self._until_sleep, self._is_awake = ExitStack(), False
        self._engine_of: dict[Response, int] = {}
        self._first_fresh: dict[Response, int] = {}  # for training, where each one's tokens since waking begin
        engine = VllmEngine if plan.engine == "vllm" else TorchEngine
        self._own = engine(args, plan, task.stop_ids, interrupted) if ranks.is_actor else None

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Give the engines the policy's newest weights and the GPUs' memory."""
        began, self.logprob_gap = time.perf_counter(), None
        if self._own:
            if self._plan.offload:
                self._until_sleep.enter_context(offloaded(self._models.values()))
            self._own.wake(self._models["policy"])
            self._until_sleep.callback(self._own.sleep)
        self._metrics.count("time/sync", time.perf_counter() - began)
        self._is_awake = True
        yield
        self.sleep()
        if self._first_fresh:
            self._metrics.count("tokens/sampled", sum(len(x.ids) - n for x, n in self._first_fresh.items()))
        if on_policy := [response for response in self._first_fresh if response.on_policy]:
            self._check_weights(on_policy)
        self._engine_of, self._first_fresh = {}, {}
        self._metrics.count("time/sample", time.perf_counter() - began)

    def sleep(self) -> None:
        """Free the engine's memory and bring offloaded tensors back, unless that is done."""
        self._is_awake = False
        self._until_sleep.close()

    def require_same(self, problems: Sequence[Problem], others: Any) -> None:
        seen = self._ranks.gather([others, *((problem.id, problem.question) for problem in problems)])
        require(
            seen.count(seen[0]) == len(seen),
            "the ranks chose different problems, texts or settings; seed the choice alike",
        )

    def sample(self, goals: Mapping[Response, int], options: SamplingOptions, for_training: bool) -> None:
        """Sample each response to its end, or until it has its goal of tokens. Ranks gather once, at the end.

        A response stays with one engine through its turns, so that the prefix cache holds them.
        """
        require(self._is_awake, "call the sampler inside `with sampler.awake():`")
        responses, width, turns = list(goals), self._plan.tensor_parallel, self._task.turns
        lengths = [len(response.prompt_ids) + len(response.prefix_ids) for response in responses]
        shares = packing.requests_by_engine(lengths, options.max_new_tokens, self._count)
        for engine, rows in enumerate(shares if for_training else ()):
            for response in (responses[row] for row in rows):
                self._engine_of[response] = engine
                self._first_fresh.setdefault(response, len(response.ids))
        samples: dict[int, Sample] = {}
        replies: list[tuple[int, list[dict[str, Any]]]] = []
        if self._own:
            rows, seat = shares[self._ranks.rank // width], self._ranks.rank % width
            queue = self._own.queue(
                Decoding(options.temperature, options.top_p, turns.stop_strings, self._task.tokenizer.decode)
            )
            own = Dialogues(
                queue, turns, {responses[row]: goals[responses[row]] for row in rows}, lambda n: n % width == seat
            )
            own.run()
            # All ranks of an engine have its results, and each passes on a part.
            for row, done, added in list(zip(rows, own.responses, own.replies, strict=True))[seat::width]:
                old = len(responses[row].ids)
                samples[row] = done.ids[old:].numpy(), done.sampler_logprobs[old:].numpy()
                replies.append((row, added))
        unclosed = turns.leave_all()
        self._stop_if_interrupted()
        if errors := [error for own_errors in self._ranks.gather(unclosed) for error in own_errors]:
            warn(f"Env.close failed {len(errors)} times, first with {errors[0]}")
        for row, ids, logprobs in self._ranks.gather_samples(samples):
            responses[row].extend(ids, logprobs)
        for row, added in itertools.chain(*self._ranks.gather(replies)):
            for reply in added:
                responses[row].add_reply(**reply)

    def score(self, responses: Sequence[Response]) -> None:
        """Each rank's reward workers score a part."""
        began = time.perf_counter()
        results = self._ranks.share_out(lambda own: list(map(vars, self._task.score(own))), responses)
        self._stop_if_interrupted()  # a signal to the whole job also ends the programs that a verifier is running
        for response, result in zip(responses, results, strict=True):
            response.result = Result(**result)
        if self._is_awake:
            self._metrics.count("time/score", time.perf_counter() - began)

    def cast_votes(self, groups: list[Group]) -> None:
        """Find each scored response's `equal_answer`."""
        cast = self._ranks.share_out(lambda own: [votes.cast(group, self._task.accepts) for group in own], groups)
        self._stop_if_interrupted()
        for response, vote in zip(itertools.chain(*groups), itertools.chain(*cast), strict=True):
            response.equal_answer = vote

    def _stop_if_interrupted(self) -> None:
        if any(self._ranks.gather(self._interrupted.is_set())):
            self._stop("Interrupted.")

    def _check_weights(self, sampled: list[Response]) -> None:
        """Stop before the update if an engine's log-probs of its newest tokens are not the policy's."""
        count = max(1, _CHECKED_SLICES // self._count) if self._args.rollout_budget else 1
        longest_first = sorted(sampled, key=lambda x: self._first_fresh[x] - len(x.ids))
        checked = [[x for x in longest_first if self._engine_of[x] == n][:count] for n in range(self._count)]
        responses = [response for own in checked for response in own]
        logprobs = self._models["policy"].predict(responses, torch.arange(len(responses)))[0]
        pairs = zip(responses, logprobs.split([len(response.ids) for response in responses]), strict=True)
        gaps = {x: (found - x.sampler_logprobs)[self._first_fresh[x] :].abs() for x, found in pairs}
        gap = max(torch.cat([gaps[response] for response in own]).mean().item() for own in checked if own)
        self.logprob_gap = gap
        limit = self._args.max_logprob_gap or (0.005 if self._plan.dtype == torch.float32 else 0.25)
        require(
            not gap > limit,
            f"the sampler's log-probs differ from the trainer's by {gap:.3g} per token, so its weights are probably "
            f"stale. If the gap is only rounding, raise --max-logprob-gap above {limit} and consider --tis-cap 2",
        )
