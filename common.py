"""What the four papers share and what can change a result: loss aggregation, GAE, rollouts, batches and evaluation.

Whatever a paper decides is in that paper's script. What must not change a result, such as ranks, engines and files,
is in the package scripts/plain_rlvr. `__all__` is a script's whole API.

Shapes: P prompts, G samples per prompt, B responses, N tokens of all responses laid end to end, T response tokens
of one micro-batch. Nothing is padded, and position t always means response token t.
"""

import functools
import importlib.util
import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

# Use the package that lies beside this file, in a checkout or from a wheel, whichever other one is installed.
_HERE = Path(__file__).resolve().parent
_PACKAGE = next(filter(Path.is_file, [_HERE / "scripts/plain_rlvr/__init__.py", _HERE / "plain_rlvr/__init__.py"]))
if "plain_rlvr" not in sys.modules:
    _spec: Any = importlib.util.spec_from_file_location("plain_rlvr", _PACKAGE)
    sys.modules["plain_rlvr"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["plain_rlvr"])

from plain_rlvr import packing, skipping
from plain_rlvr.console import require, say, warn
from plain_rlvr.data.cells import Problem
from plain_rlvr.launch import launch
from plain_rlvr.model import Model, load_critic, load_policy, load_reference, offloaded
from plain_rlvr.packing import deal
from plain_rlvr.ranks import Sample
from plain_rlvr.reward_checks import RewardMonitor, check_results
from plain_rlvr.reward_worker import Result
from plain_rlvr.run import Run
from plain_rlvr.settings import Args, parse_args, require_nonnegative
from plain_rlvr.setup import Setup
from plain_rlvr.torch_engine import TorchEngine
from plain_rlvr.vllm_engine import VllmEngine

# fmt: off
__all__ = [
    "Args", "parse_args", "launch", "require", "require_nonnegative", "say", "warn",
    "Setup", "Run", "Model", "load_policy", "load_reference", "load_critic",
    "LossAgg", "loss_weights", "gae", "whiten", "explained_variance", "deal",
    "Response", "Sampler", "evaluation_metrics",
    "Batch", "MicroBatch", "micro_batches", "predict",
]
# fmt: on


# ---- Loss aggregation and advantages ----

LossAgg = Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


def loss_weights(lengths: Tensor, rows: Tensor, mode: LossAgg, max_new_tokens: float) -> Tensor:
    """Loss aggregation: the weight [B] of each response's tokens in the loss over `rows`, and 0 for other responses.

    Denominators count all of `rows`, so the sums add up to the same loss however micro-batches and ranks split them.
    """
    counts = lengths[rows].double()
    denominators: dict[str, Tensor | float] = {
        "token-mean": counts.sum(),
        "seq-mean-token-mean": counts.count_nonzero() * counts,
        "seq-mean-token-sum": counts.count_nonzero().double(),
        "seq-mean-token-sum-norm": len(rows) * max_new_tokens,
    }
    weights = torch.zeros(len(lengths), dtype=torch.float64)
    weights[rows] = torch.where(counts > 0, torch.ones_like(counts) / denominators[mode], 0)
    return weights


def gae(rewards: Tensor, values: Tensor, lengths: Tensor, gamma: float, lam: float | Tensor) -> Tensor:
    """Generalised advantage estimates [N] from rewards and values [N], with one λ for all responses or one each [B].

    A_t = Σ_k (γλ)^k δ_{t+k}, where δ_t = r_t + γ V_{t+1} − V_t and the value after the last token is 0.
    """
    advantages = torch.empty_like(values)
    sizes = lengths.tolist()
    lams = torch.as_tensor(lam, dtype=torch.float64).expand(len(sizes)).tolist()
    responses = zip(advantages.split(sizes), rewards.split(sizes), values.split(sizes), lams, strict=True)
    for advantage, reward, value, own_lam in responses:
        total = reward.double() - value
        total[:-1].add_(value[1:], alpha=gamma)
        # Each total holds `span` terms of its sum and each round doubles that: 15 rounds for 20,480 tokens.
        span = 1
        while span < len(total):
            total[:-span] += (gamma * own_lam) ** span * total[span:]
            span *= 2
        advantage.copy_(total)
    return advantages


def whiten(x: Tensor) -> Tensor:
    """Shift to mean 0 and scale to variance 1. A single number becomes 0."""
    if len(x) < 2:
        return torch.zeros_like(x)
    return (x - x.mean()).div_((x.var() + 1e-8).sqrt())


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for a constant one, and NaN if the returns do not vary beyond rounding."""
    variance = returns.var(correction=0)
    return torch.where(variance > 1e-10, 1 - (returns - values).var(correction=0) / variance, math.nan)


# ---- Rollouts ----


@dataclass(eq=False)
class Response:
    """One sampled and scored response."""

    problem: Problem
    prompt_ids: Tensor  # the same object for all responses of a group
    ids: Tensor  # as sampled, with the stop token if there was one
    sampler_logprobs: Tensor
    truncated: bool
    result: Result

    @property
    def score(self) -> float:
        """The verifier's score, which is what is trained on."""
        return self.result.score

    @property
    def correct(self) -> float:
        """From 0 to 1, where 1 means right. It is the score, unless the reward returns the two apart."""
        return self.result.correct


@functools.lru_cache(maxsize=2)
def _epoch_order(problems: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(problems)


class Sampler:
    """Samples and scores responses, and gives all of them to every rank. Make it first: vLLM needs an empty GPU."""

    def __init__(self, setup: Setup) -> None:
        self._args, self._task, self._state = setup.args, setup.task, setup.state
        self._ranks, self._plan, self._models, self._metrics = setup.ranks, setup.plan, setup.models, setup.metrics
        self._interrupted, self._sampling, self._stop = setup.interrupted, setup.sampling, setup.stop
        self._unlogged: list[Response] = []
        self._monitor = RewardMonitor(setup.args.reward, setup.task.reward.instruction)
        engine = VllmEngine if setup.plan.engine == "vllm" else TorchEngine
        self._engine = None
        if setup.ranks.is_actor:
            self._engine = engine(setup.args, setup.plan, setup.task.stop_ids, setup.interrupted)

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Give the engine the policy's newest weights and the GPU's memory. It sleeps again on leaving."""
        began = time.perf_counter()
        if self._engine:
            if self._plan.offload:
                self._sampling.enter_context(offloaded(self._models.values()))
            self._engine.wake(self._models["policy"])
            self._sampling.callback(self._engine.sleep)
        yield
        self._sampling.close()
        self._metrics.count("time/sample", time.perf_counter() - began)

    def rollout(self, prompts: int) -> list[list[Response]]:
        """A group of responses to each of the next so many training problems, which are reshuffled every epoch."""
        assert self._task.train is not None
        problems, first = self._task.train.problems, self._state["problems_drawn"]
        self._state["problems_drawn"] += prompts
        places = (divmod(draw, len(problems)) for draw in range(first, first + prompts))
        chosen = [problems[_epoch_order(len(problems), self._args.seed, epoch)[index]] for epoch, index in places]
        groups = self._sample(chosen, self._args.group_size, top_p=1.0, stream=0, first=first)

        responses, log = list(itertools.chain(*groups)), self._metrics.log
        self._unlogged += responses if self._args.log_all_responses else []
        log("train/accuracy", torch.tensor([response.correct == 1 for response in responses]))
        log("train/response_length", torch.tensor([len(response.ids) for response in responses]))
        log("train/truncated", torch.tensor([response.truncated for response in responses]))
        for status in ("no_answer", "timeout", "error"):
            log(f"verifier/{status}", torch.tensor([response.result.status == status for response in responses]))
        for source in self._task.train.sources if len(self._task.train.sources) > 1 else ():
            own = [response.correct == 1 for response in responses if response.problem.source == source]
            log(f"train/{source}/accuracy", torch.tensor(own))
        for name in {name for response in responses for name in response.result.parts}:
            parts = [response.result.parts[name] for response in responses if name in response.result.parts]
            log(f"reward/{name}", torch.tensor(parts, dtype=torch.float64))
        self._metrics.count("tokens/sampled", sum(len(response.ids) for response in responses))
        return groups

    def evaluation_sets(self) -> Iterator[tuple[str, list[list[Response]]]]:
        """The name of each evaluation set, and a group of responses to each of its problems."""
        for name, problems in self._task.evaluation.items():
            yield name, self._sample(problems, self._args.eval_samples, self._args.eval_top_p, stream=1, first=0)

    def evaluate(self) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """The metrics of all evaluation sets, and a few of their responses as text."""
        metrics: dict[str, float] = {}
        shown = []
        with self.awake():
            for name, groups in self.evaluation_sets():
                metrics |= {f"eval/{name}/{key}": value for key, value in evaluation_metrics(groups).items()}
                shown += [{"set": name, **self.record(group[0])} for group in groups[:3]]
        return metrics | {"time/eval": self._metrics.take("time/sample")}, shown

    def record(self, response: Response) -> dict[str, Any]:
        """A response as text, with its prompt, reference answer and score."""
        return {
            "question": response.problem.question,
            "prompt": self._task.tokenizer.decode(response.prompt_ids.tolist()),
            "response": self._task.decode(response.problem, response.prompt_ids, response.ids.tolist()),
            "answer": response.problem.answer,
            "score": response.score,
            "correct": response.correct,
            "status": response.result.status,
            "truncated": response.truncated,
        }

    def records_to_log(self, batch: "Batch") -> list[dict[str, Any]]:
        """For rank 0, four responses of a step's batch, or under --log-all-responses all that the step sampled."""
        sampled, self._unlogged, trained_on = self._unlogged, [], {id(response.ids) for response in batch.responses}
        if self._ranks.rank:
            return []
        if not self._args.log_all_responses:
            return [self.record(response) for response in batch.responses[:: max(1, len(batch) // 4)][:4]]
        return [self.record(response) | {"discarded": id(response.ids) not in trained_on} for response in sampled]

    def logprob_gap(self, batch: "Batch") -> float:
        """How far the policy's log-probs are from the sampler's, per token, on one response per rank."""
        rows = torch.arange(min(len(batch), self._ranks.actors))
        gaps = (predict(self._models["policy"], batch, rows) - batch.sampler_logprobs).abs()
        return gaps[: int(batch.lengths[rows].sum())].mean().item()

    def _sample(
        self, problems: Sequence[Problem], size: int, top_p: float, stream: int, first: int
    ) -> list[list[Response]]:
        """Groups of `size` responses. Each engine samples some of them, and its `width` ranks share the scoring."""
        if not problems:
            return []
        ranks, width = self._ranks, self._plan.tensor_parallel
        prompts = [torch.tensor(self._task.encode(problem)) for problem in problems]
        samples: dict[int, Sample] = {}
        if self._engine:
            shares = packing.requests_by_engine(prompts, size, self._args.max_new_tokens, ranks.actors // width)
            rows = shares[ranks.rank // width]
            # A response's random stream depends on which draw and which sample it is, and on nothing else.
            keys = [[self._args.seed, stream, first + row // size, row % size] for row in rows]
            seeds = [int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]) >> 1 for key in keys]
            generated = self._engine.generate([prompts[row // size] for row in rows], seeds, top_p)
            samples = dict(list(zip(rows, generated, strict=False))[ranks.rank % width :: width])
        self._stop_if_interrupted()
        texts = [
            self._task.decode(problems[row // size], prompts[row // size], samples[row][0].tolist()) for row in samples
        ]
        results = self._task.score(texts, [problems[row // size] for row in samples])
        self._stop_if_interrupted()  # a signal to the whole job also ends the programs that a verifier is running
        responses = []
        for row, (ids, logprobs, result) in enumerate(ranks.gather_samples(samples, results)):
            truncated = int(ids[-1]) not in self._task.stop_ids
            responses.append(Response(problems[row // size], prompts[row // size], ids, logprobs, truncated, result))
        check_results([response.result for response in responses])
        self._monitor.watch(responses, self.record)
        return [responses[start : start + size] for start in range(0, len(responses), size)]

    def _stop_if_interrupted(self) -> None:
        if any(self._ranks.gather(self._interrupted.is_set())):
            self._stop("Interrupted.")


# ---- Batches ----


class Batch:
    """The responses of one step, group after group, as CPU tensors. Every rank holds the same one."""

    def __init__(self, groups: list[list[Response]]) -> None:
        self.responses = responses = list(itertools.chain(*groups))
        self.lengths = torch.tensor([len(response.ids) for response in responses], dtype=torch.int64)  # [B]
        self.prompt_lengths = torch.tensor([len(response.prompt_ids) for response in responses], dtype=torch.int64)
        self.scores = torch.tensor([response.score for response in responses], dtype=torch.float32)  # [B]
        self.correct = torch.tensor([response.correct for response in responses], dtype=torch.float32)  # [B]
        self.truncated = torch.tensor([response.truncated for response in responses], dtype=torch.bool)  # [B]
        self.sampler_logprobs = torch.cat([torch.zeros(0), *(x.sampler_logprobs for x in responses)])  # [N]

    def __len__(self) -> int:
        return len(self.responses)


class MicroBatch(packing.PackedRow):
    """The responses of one forward pass on this rank, with T tokens in all. It may hold none."""

    def __init__(self, batch: Batch, rows: list[int], device: torch.device) -> None:
        groups = [[batch.responses[row] for row in group] for group in packing.by_prompt(batch.responses, rows)]
        pairs = [(group[0].prompt_ids, [response.ids for response in group]) for group in groups]
        super().__init__(pairs or [(torch.arange(1), [])], device)
        self._device = device
        index = torch.tensor(rows, dtype=torch.int64)
        self.lengths = batch.lengths[index]
        """The lengths of its responses, which add up to T."""
        self._rows = index.repeat_interleave(self.lengths)  # [T], each token's response
        shifts = batch.lengths.cumsum(0)[index] - self.lengths.cumsum(0)
        self.places = torch.arange(len(self._rows)) + shifts.repeat_interleave(self.lengths)  # [T], its place in N
        self.factors: skipping.Factors | None = None

    def select(self, per_token: Tensor) -> Tensor:
        """This micro-batch's tokens [T] out of the batch's [N]."""
        return per_token[self.places].to(self._device)

    def repeat(self, per_response: Tensor) -> Tensor:
        """One number per response of the batch [B], repeated for each of its tokens here [T]."""
        repeated = per_response[self._rows].to(self._device)
        return self.factors.track(repeated, per_response) if self.factors else repeated

    def aggregate(self, losses: Tensor, weights: Tensor) -> Tensor:
        """This micro-batch's part of a loss, from token losses [T] and `loss_weights` [B]."""
        return (losses * self.repeat(weights).to(losses.dtype)).sum()


def micro_batches(model: Model, batch: Batch, rows: Tensor, needed: Tensor | None = None) -> Iterator[MicroBatch]:
    """This rank's share of one update on `rows`. Call `model.backward` once for each.

    `needed` [B] is a guess at which responses have a gradient, and never changes the result. The others are skipped
    only if the loss turns out to be a multiple of something that is 0 for them, such as their advantage.
    """
    deferred = torch.zeros(len(batch), dtype=torch.bool)
    if needed is not None:
        deferred[rows[1:]] = ~needed[rows[1:]]  # one response is always run, so that the update has metrics
    overlooked = torch.zeros_like(deferred)
    for micro in _accumulate(model, batch, rows[~deferred[rows]]):
        micro.factors = skipping.Factors(len(batch)) if deferred.any() else None
        yield micro
        if micro.factors:
            overlooked |= deferred & ~micro.factors.vanishes(model.micro_batch_losses)
    if deferred.any() and (overlooked := model.ranks.any_in_pool(overlooked)).any():
        yield from _accumulate(model, batch, overlooked.nonzero()[:, 0])


def _accumulate(model: Model, batch: Batch, rows: Tensor) -> Iterator[MicroBatch]:
    """Gradient accumulation over `rows`: DDP reduces only in the last micro-batch."""
    parts = model.own_micro_batches(batch.responses, rows)
    for number, own_rows in enumerate(parts, 1):
        with model.accumulating() if number < len(parts) else nullcontext():
            yield MicroBatch(batch, own_rows, model.ranks.device)
        model.micro_batch_losses.clear()


def predict(model: Model, batch: Batch, rows: Tensor | None = None) -> Tensor:
    """A policy's log-probs or a critic's values [N], without gradient and 0 outside `rows`.

    Every rank calls this and gets the result, whether or not it holds the model.
    """
    result = torch.zeros_like(batch.sampler_logprobs)
    if model.here:
        for own_rows in model.own_micro_batches(batch.responses, torch.arange(len(batch)) if rows is None else rows):
            micro = MicroBatch(batch, own_rows, model.ranks.device)
            result[micro.places] = model.infer(micro).cpu()
    return model.ranks.sum(result)


# ---- Evaluation ----


def _majority_is_right(group: list[Response]) -> bool:
    """Responses without an answer do not vote, and a tie goes to the answer that was sampled first."""
    voters = [response for response in group if response.result.extracted is not None]
    votes = Counter(response.result.extracted for response in voters)
    return bool(voters) and max(voters, key=lambda response: votes[response.result.extracted]).correct == 1


def evaluation_metrics(groups: list[list[Response]]) -> dict[str, float]:
    """avg@k with its standard error over problems, pass@k and maj@k, from k responses to each problem."""
    responses, k = list(itertools.chain(*groups)), len(groups[0])
    accuracy = np.array([[response.correct == 1 for response in group] for group in groups]).mean(axis=1)  # [P]
    metrics = {
        f"avg@{k}": accuracy.mean(),
        "stderr": accuracy.std(ddof=1) / len(groups) ** 0.5 if len(groups) > 1 else math.nan,
        f"pass@{k}": (accuracy > 0).mean(),
        "score": np.mean([response.score for response in responses]),
        "finished": np.mean([not response.truncated for response in responses]),
        "response_length": np.mean([len(response.ids) for response in responses]),
    }
    # A reward file without `extract` gives nothing to vote on.
    if any(response.result.extracted is not None or response.result.status == "no_answer" for response in responses):
        metrics[f"maj@{k}"] = np.mean([_majority_is_right(group) for group in groups])
    return {name: float(value) for name, value in metrics.items()}
