"""What a sampler's calls tell the user: metrics, warnings, and their part of the step's record. It changes nothing."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from plain_rlvr import source_code
from plain_rlvr.console import warn
from plain_rlvr.data.cells import Problem
from plain_rlvr.distributed.metrics import Metrics
from plain_rlvr.rewards.checks import RewardMonitor, check_results
from plain_rlvr.rollout.options import SamplingOptions, describe_tokens
from plain_rlvr.rollout.response import Group, Response, to_plain
from plain_rlvr.rollout.task import Task
from plain_rlvr.settings import Args

_USUAL_AGE = 2  # steps that a finished group may wait without a warning
_EXCERPT = 1000  # characters

Call = dict[str, Any]
"""A sampler call's `name`, its `arguments` and the `groups` that it gave, as JSON values and tensors."""


def describe_prompts(prompts: int | Sequence[Problem]) -> int | list[str]:
    """The argument of `rollout` in a record: the count, or a hash of each problem."""
    if isinstance(prompts, Sequence):
        return [source_code.digest_json([x.prompt, x.answer, x.row, x.tools]) for x in prompts]
    return int(prompts)


def describe_texts(responses: Sequence[Response]) -> list[Any]:
    """The arguments of `from_texts` in a record."""
    return [describe_tokens([x.ids for x in responses]), describe_prompts([x.problem for x in responses])]


def excerpt(value: Any) -> str | None:
    """A value as text of bounded length, since a reference that consists of code tests may take megabytes."""
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}… [an excerpt of {len(text):,} characters]"


class Monitor:
    """Is shown every scored response, and stops the run if the reward mostly failed in a step or an evaluation."""

    def __init__(self, args: Args, task: Task, metrics: Metrics, state: dict[str, Any]) -> None:
        self._args, self._task, self._metrics, self._state = args, task, metrics, state
        self.has_steps = False
        """Without a run there are no steps: then nothing is kept, and the reward is judged on each call."""
        self.stops_evaluations = True
        """Whether an evaluation in which the reward mostly failed ends the program before its results are known."""
        self._calls: list[Call] = []
        self._rewards = RewardMonitor(args.reward, task.spec.instruction)
        self._sampled: list[Response] = []  # in this step
        self._warning_age = max(_USUAL_AGE, args.max_staleness or 0)

    def add(self, prompts: int | Sequence[Problem], options: SamplingOptions, groups: list[Group], log: bool) -> None:
        """Take note of a `rollout` call."""
        counters = {name: self._state[name] for name in ("problems_drawn", "problems_chosen") if name in self._state}
        self._keep("rollout", describe_prompts(prompts), groups, settings=options.describe(), counters=counters)
        # A script that chooses problems may make many small calls.
        self._watch([x for group in groups for x in group], judge=not isinstance(prompts, Sequence), log=log)

    def add_texts(self, responses: list[Response]) -> None:
        """Take note of a `from_texts` call. These are not the policy's responses, so they stay out of train/*."""
        self._keep("from_texts", describe_texts(responses), [[response] for response in responses])
        self._watch(responses, judge=False, log=False)

    def add_evaluation(self, name: str, groups: list[Group]) -> None:
        problems = [{key: value for key, value in vars(x[0].problem).items() if key != "chat"} for x in groups]
        self._keep("evaluation_sets", name, groups, problems=problems)
        responses = [response for group in groups for response in group]
        if self.stops_evaluations:
            check_results([response.result for response in responses])
        self._rewards.watch(responses, self._task.as_text)

    def end_sampling(self, logprob_gap: float | None) -> None:
        """Take note that the script has left `awake`."""
        self._keep("awake", None, [], logprob_gap=logprob_gap)
        if logprob_gap is not None:
            self._metrics.log("sampler/fresh_logprob_gap", logprob_gap)
        self._judge_early()

    def take_calls(self) -> list[Call]:
        """The calls since the last time."""
        calls, self._calls = self._calls, []
        return calls

    def add_dropped(self, groups: int) -> None:
        self._metrics.count("rollout/dropped_groups", groups)

    def end_step(self, trained_on: Sequence[Response]) -> list[tuple[Response, dict[str, Any]]]:
        """Judge the step, and return the responses for samples.jsonl, each with its further fields."""
        sampled, self._sampled = self._sampled, []
        check_results([response.result for response in sampled])
        if self._args.rollout_budget and trained_on:
            self._log_staleness(trained_on)
        if not self._args.log_all_responses:
            return [(response, {}) for response in trained_on[:: max(1, len(trained_on) // 4)][:4]]
        kept = {id(response.ids) for response in trained_on}
        return [(response, {"discarded": id(response.ids) not in kept}) for response in sampled]

    def _watch(self, responses: list[Response], judge: bool, log: bool) -> None:
        if self.has_steps:
            self._sampled += responses
        else:
            check_results([response.result for response in responses])
        if judge:
            self._judge_early()
        self._rewards.watch(responses, self._task.as_text)
        self._log_failures(responses)
        if log:
            self._log(responses)

    def _judge_early(self) -> None:
        """Judge the reward if there is a step's worth of responses. Before an update, the last step can be saved."""
        if len(self._sampled) >= self._args.prompts_per_step * self._args.group_size:
            check_results([response.result for response in self._sampled])

    def _keep(self, name: str, arguments: Any, groups: list[Group], **more: Any) -> None:
        if self.has_steps:
            plain = [to_plain(group) | {"answer": excerpt(group[0].problem.answer)} for group in groups]
            self._calls.append({"name": name, "arguments": arguments, "groups": plain, **more})

    def _log_failures(self, responses: list[Response]) -> None:
        self._metrics.count("tokens/sampled", 0)  # a step that only takes waiting groups reports it too
        if self._task.turns.tools:
            errors = [error for response in responses for error in response.tool_errors]
            self._metrics.count("tools/calls", len(errors))
            self._metrics.count("tools/errors", sum(map(bool, errors)))
        for status in ("no_answer", "timeout", "error"):
            self._metrics.log(f"verifier/{status}", torch.tensor([response.status == status for response in responses]))

    def _log(self, responses: list[Response]) -> None:
        log, sources = self._metrics.log, self._task.train.sources if self._task.train else ()
        log("train/accuracy", torch.tensor([response.correct == 1 for response in responses]))
        log("train/response_length", torch.tensor([len(response.ids) for response in responses]))
        log("train/truncated", torch.tensor([response.truncated for response in responses]))
        if self._task.turns.limit > 1:
            log("train/turns", torch.tensor([response.turns for response in responses]))
        for source in sources if len(sources) > 1 else ():
            correct = [response.correct == 1 for response in responses if response.problem.source == source]
            log(f"train/{source}/accuracy", torch.tensor(correct))
        for name in {name for response in responses for name in response.result.parts}:
            parts = [response.result.parts[name] for response in responses if name in response.result.parts]
            log(f"reward/{name}", torch.tensor(parts, dtype=torch.float64))

    def _log_staleness(self, responses: Sequence[Response]) -> None:
        stale, age = sum(x.stale_tokens for x in responses), max(x.age for x in responses)
        self._metrics.log("rollout/stale_tokens", stale / sum(len(x.ids) for x in responses))
        self._metrics.log("rollout/max_age", age)
        if age > self._warning_age:
            self._warning_age = 2 * age
            warn(f"this step trained on groups that ended {age} steps ago; --max-staleness 2 would drop them")
