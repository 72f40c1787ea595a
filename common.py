"""What the four papers share: loss aggregation, GAE, which problems are drawn and how, batches, and evaluation.

Whatever a paper decides is in that paper's script. The package scripts/plain_rlvr makes all this fast and fits it to
real data and machines; docs/architecture.md lists the few things that it decides. `__all__` is a script's whole API.

Shapes: P prompts, G samples per prompt, B responses, N tokens of all responses laid end to end, T response tokens
of one micro-batch. Nothing is padded, and position t always means response token t. Only the model's tokens count:
a prefix, and the replies between its turns, are context.
"""

import dataclasses
import functools
import importlib.util
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, overload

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

from plain_rlvr.console import require, say, warn
from plain_rlvr.data.cells import Problem
from plain_rlvr.distributed.launch import launch
from plain_rlvr.model import packing
from plain_rlvr.model.model import Model
from plain_rlvr.model.packing import deal
from plain_rlvr.rollout import options
from plain_rlvr.rollout.backlog import Backlog
from plain_rlvr.rollout.options import SamplingOptions, TextOrIds
from plain_rlvr.rollout.response import NO_IDS, UNSCORED, Group, Response, has_ended, new_group
from plain_rlvr.settings import Args, require_nonnegative
from plain_rlvr.storage.resume import parse_args
from plain_rlvr.train.loop import Run
from plain_rlvr.train.models import load_critic, load_policy, load_reference
from plain_rlvr.train.setup import Setup

# fmt: off
__all__ = [
    "Args", "parse_args", "launch", "require", "require_nonnegative", "say", "warn",
    "Setup", "Run", "Model", "load_policy", "load_reference", "load_critic",
    "LossAgg", "loss_weights", "gae", "whiten", "explained_variance", "deal",
    "Problem", "Response", "Sampler", "evaluation_metrics",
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

_DRAWN, _EVALUATED, _CHOSEN = 0, 1, 2  # the three series of random streams


@functools.lru_cache(maxsize=2)
def _epoch_order(problems: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(problems)


def _response_seed(seed: int, series: int, draw: int, sample: int) -> int:
    """A response's random stream depends on which draw and which sample it is, and on nothing else."""
    return int(np.random.SeedSequence([seed, series, draw, sample]).generate_state(1, np.uint64)[0]) >> 1


def _responses(groups: Iterable[Group]) -> list[Response]:
    return [response for group in groups for response in group]


def _give_failures_the_lowest_score(responses: list[Response]) -> None:
    """Where scores can be negative, the 0 of a failed reward would otherwise earn an advantage."""
    lowest = min([0.0, *(response.score for response in responses)])
    for response in responses:
        if response.has_failed:
            response.result = dataclasses.replace(response.result, score=lowest)


class Sampler:
    """Draws problems, and seeds, finishes and scores their responses. Make it first: vLLM needs an empty GPU."""

    def __init__(self, setup: Setup) -> None:
        self._args, self._task, self._state = setup.args, setup.task, setup.state
        self._engines, self._monitor, self._backlog = setup.start_engines(), setup.monitor, setup.backlog
        self.problems: Sequence[Problem] = setup.task.train.problems if setup.task.train else []
        """The training problems. Each one's `id` is its index here."""
        self.tokenizer = setup.task.tokenizer

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Give the engine the policy's newest weights and the GPU's memory. It sleeps again on leaving."""
        with self._engines.awake():
            yield
        self._monitor.end_sampling(self._engines.logprob_gap)

    def rollout(
        self,
        prompts: int | Sequence[Problem],
        *,
        group_size: int | None = None,
        temperature: float | None = None,
        max_new_tokens: int | None = None,
        prefixes: Sequence[TextOrIds] | None = None,
        log: bool = True,
    ) -> list[Group]:
        """So many groups of responses to the next training problems, or one group for each of the given problems.

        A setting that is None is the flag's. A problem's prefix is the start of its responses, and is not trained on.
        """
        settings = {"group_size": group_size, "temperature": temperature, "max_new_tokens": max_new_tokens}
        how = options.of_call(self._args, self._task, prompts, prefixes, **settings)
        self._engines.require_same(prompts if isinstance(prompts, Sequence) else [], how.describe())
        if isinstance(prompts, Sequence):
            groups = self._begin(prompts, how, _CHOSEN, self._count("problems_chosen", len(prompts)))
            self._finish(groups, how)
        elif self._backlog:
            groups = self._take_finished(self._backlog, int(prompts), how)
        else:
            groups = self._draw(int(prompts), how)
            self._finish(groups, how)
        _give_failures_the_lowest_score(_responses(groups))
        self._monitor.add(prompts, how, groups, log)
        return groups

    def from_texts(self, problems: Sequence[Problem], texts: Sequence[TextOrIds]) -> list[Response]:
        """A scored response for each text, or tensor of ids, that the policy has not sampled."""
        responses = options.responses_from(self._args, self._task, problems, texts)
        self._engines.require_same(problems, options.describe_tokens([response.ids for response in responses]))
        self._engines.score(responses)
        _give_failures_the_lowest_score(responses)
        self._monitor.add_texts(responses)
        return responses

    def evaluation_sets(self) -> Iterator[tuple[str, list[Group]]]:
        """The name of each evaluation set, and a group of responses to each of its problems."""
        how = SamplingOptions(
            self._args.eval_samples, self._args.temperature, self._args.max_new_tokens, self._args.eval_top_p
        )
        for name, problems in self._task.evaluation.items():
            groups = self._begin(problems, how, _EVALUATED, first_draw=0)
            self._finish(groups, how, for_training=False)
            self._engines.cast_votes(groups)
            self._monitor.add_evaluation(name, groups)
            yield name, groups

    def evaluations(self) -> Iterator[tuple[str, list[Group], dict[str, float]]]:
        """For the run: the same, with each set's metrics."""
        return ((name, groups, evaluation_metrics(groups)) for name, groups in self.evaluation_sets())

    def record(self, response: Response) -> dict[str, Any]:
        """A response as text, with its prompt, reference answer and score. Of several turns, `response` is the last."""
        return self._task.as_text(response)

    def _draw(self, count: int, how: SamplingOptions) -> list[Group]:
        """Begin groups for the next training problems, which are reshuffled every epoch."""
        total, first = len(self.problems), self._count("problems_drawn", count)
        places = (divmod(draw, total) for draw in range(first, first + count))
        problems = [self.problems[_epoch_order(total, self._args.seed, epoch)[index]] for epoch, index in places]
        return self._begin(problems, how, _DRAWN, first)

    def _count(self, counter: str, draws: int) -> int:
        """Number so many more draws, and return the first number. The counters are part of the run's state."""
        first = self._state.get(counter, 0)
        self._state[counter] = first + draws
        return first

    def _begin(self, problems: Sequence[Problem], how: SamplingOptions, series: int, first_draw: int) -> list[Group]:
        """For each problem, a group of empty responses with their seeds."""
        groups, on_policy = [], how.temperature == self._args.temperature
        seed = self._args.eval_seed if series == _EVALUATED and self._args.eval_seed is not None else self._args.seed
        for index, problem in enumerate(problems):
            seeds = [_response_seed(seed, series, first_draw + index, sample) for sample in range(how.group_size)]
            prompt = torch.tensor(self._task.encode(problem, whole=series == _EVALUATED))
            prefix = how.prefixes[index] if how.prefixes else NO_IDS
            groups.append(new_group(problem, prompt, seeds, how.max_new_tokens, prefix_ids=prefix, on_policy=on_policy))
        return groups

    def _finish(
        self, groups: list[Group], how: SamplingOptions, budget: int | None = None, for_training: bool = True
    ) -> None:
        """Sample each response to its end, or for `budget` more of its own tokens, and score the groups that end."""
        goals = {x: len(x.ids) + (how.max_new_tokens if budget is None else budget) for x in _responses(groups)}
        self._engines.sample({x: goal for x, goal in goals.items() if not x.ended}, how, for_training)
        self._engines.score([x for x in _responses(filter(has_ended, groups)) if x.result == UNSCORED])

    def _take_finished(self, backlog: Backlog, count: int, how: SamplingOptions) -> list[Group]:
        """Partial rollouts: groups are sampled a budget at a time, and wait in the backlog between steps."""
        if backlog.is_new_step:
            for response in _responses(backlog.groups):
                if response.has_failed:
                    response.forget_failure()
            self._finish(backlog.groups, how, budget=0, for_training=False)  # asks again, since an outage may be over
            self._monitor.add_dropped(backlog.begin_step())
        budget = self._args.rollout_budget
        return backlog.take(count, lambda n: self._draw(n, how), lambda groups: self._finish(groups, how, budget))


# ---- Batches ----


class Batch:
    """The responses of one step, group after group, as CPU tensors. Every rank holds the same one."""

    def __init__(self, groups: list[Group]) -> None:
        self.responses = responses = _responses(groups)
        self.lengths = torch.tensor([len(response.ids) for response in responses], dtype=torch.int64)  # [B]
        self.prompt_lengths = torch.tensor([len(response.prompt_ids) for response in responses], dtype=torch.int64)
        self.scores = torch.tensor([response.score for response in responses], dtype=torch.float32)  # [B]
        self.correct = torch.tensor([response.correct for response in responses], dtype=torch.float32)  # [B]
        self.truncated = torch.tensor([response.truncated for response in responses], dtype=torch.bool)  # [B]
        # [B], whether the policy sampled the response, at --temperature
        self.on_policy = torch.tensor([response.on_policy for response in responses], dtype=torch.bool)
        # [B], what --max-new-tokens counts. A reply that did not fit has reached that limit.
        counted = [max(x.length_with_replies, x.limit * x.truncated) for x in responses]
        self.lengths_with_replies = torch.tensor(counted, dtype=torch.int64)
        self.sampler_logprobs = torch.cat([torch.zeros(0), *(x.sampler_logprobs for x in responses)])  # [N]
        self.group_sizes = torch.tensor([len(group) for group in groups], dtype=torch.int64)  # [P]
        # One for each turn of each response. With single turns, these are `lengths` and `scores`.
        self.turn_lengths = torch.tensor([n for x in responses for n in x.turn_lengths], dtype=torch.int64)
        self.turn_rewards = torch.tensor([r for x in responses for r in x.turn_rewards], dtype=torch.float32)

    @functools.cached_property
    def token_rewards(self) -> Tensor:
        """Each turn's reward on its last token [N]. A response's add up to its score."""
        return torch.zeros_like(self.sampler_logprobs).index_add_(0, self.turn_lengths.cumsum(0) - 1, self.turn_rewards)

    def __len__(self) -> int:
        return len(self.responses)


class MicroBatch(packing.PackedResponses):
    """The responses that this rank runs in one forward pass, with T tokens in all. It may hold none."""

    def __init__(self, batch: Batch, rows: list[int], device: torch.device) -> None:
        super().__init__(batch.responses, batch.lengths, rows, device)

    def select(self, per_token: Tensor) -> Tensor:
        """This micro-batch's tokens [T] out of the batch's [N]."""
        return per_token[self.places].to(self.device)

    def repeat(self, per_response: Tensor) -> Tensor:
        """One number per response of the batch [B], repeated for each of its tokens here [T]."""
        return per_response[self.owners].to(self.device)

    def aggregate(self, losses: Tensor, weights: Tensor) -> Tensor:
        """This micro-batch's part of a loss, from token losses [T] and `loss_weights` [B]."""
        return (losses * self.repeat(weights).to(losses.dtype)).sum()


def micro_batches(model: Model, batch: Batch, rows: Tensor) -> Iterator[MicroBatch]:
    """This rank's share of one update on `rows`. Call `model.backward` once for each; DDP reduces in the last."""
    parts = model.own_micro_batches(batch.responses, rows)
    for number, own_rows in enumerate(parts, 1):
        with model.accumulating() if number < len(parts) else nullcontext():
            yield MicroBatch(batch, own_rows, model.ranks.device)


@overload
def predict(model: Model, batch: Batch, rows: Tensor | None = None) -> Tensor: ...
@overload
def predict(
    model: Model, batch: Batch, rows: Tensor | None = None, *, entropy: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def predict(model: Model, batch: Batch, rows: Tensor | None = None, *, entropy: bool = False) -> Any:
    """A policy's log-probs or a critic's values [N], without gradient and 0 outside `rows`.

    With `entropy`, a policy's log-probs and its entropies. Every rank calls this and gets the result, whether or not
    it holds the model.
    """
    require(not entropy or model.name != "critic", "predict cannot give entropies for a critic")
    outputs = model.predict(batch.responses, torch.arange(len(batch)) if rows is None else rows, entropy)
    return outputs if entropy else outputs[0]


# ---- Evaluation ----


def _majority_is_right(group: list[Response]) -> bool:
    """Responses without an answer do not vote, and a tie goes to the answer that was sampled first."""
    voters = [response for response in group if response.vote is not None]
    votes = Counter(response.vote for response in voters)
    return bool(voters) and max(voters, key=lambda response: votes[response.vote]).correct == 1


def _pass_at(size: int, group: Group) -> float:
    """The chance that `size` responses, drawn from the group without replacement, hold a right one. It is unbiased."""
    wrong = sum(response.correct != 1 for response in group)
    return 1 - math.comb(wrong, size) / math.comb(len(group), size)


def evaluation_metrics(groups: list[Group]) -> dict[str, float]:
    """From k responses to each problem: avg@k with its standard error over problems, pass@1, 2, 4 … k, and maj@k."""
    responses, k = _responses(groups), len(groups[0])
    accuracy = np.array([[response.correct == 1 for response in group] for group in groups]).mean(axis=1)  # [P]
    sizes = [*(2**power for power in range(k.bit_length())), k]
    metrics = {
        f"avg@{k}": accuracy.mean(),
        "stderr": accuracy.std(ddof=1) / len(groups) ** 0.5 if len(groups) > 1 else math.nan,
        **{f"pass@{size}": np.mean([_pass_at(size, group) for group in groups]) for size in sizes},
        "score": np.mean([response.score for response in responses]),
        "finished": np.mean([not response.truncated for response in responses]),
        "response_length": np.mean([len(response.ids) for response in responses]),
        "problems": len(groups),
    }
    if failed := np.mean([response.has_failed for response in responses]):  # these may have been right
        metrics |= {"failed": failed, "upper_bound": accuracy.mean() + failed}
    # A reward file without `extract` gives nothing to vote on.
    if any(response.result.extracted is not None or response.result.status == "no_answer" for response in responses):
        metrics[f"maj@{k}"] = np.mean([_majority_is_right(group) for group in groups])
    return {name: float(value) for name, value in metrics.items()}
