"""What a script may give the sampler besides problems: the settings of one call, prefixes, and whole texts."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from plain_rlvr import source_code
from plain_rlvr.console import require, user_error, warn
from plain_rlvr.data import prompts
from plain_rlvr.data.cells import Problem
from plain_rlvr.rollout.response import Response, new_group
from plain_rlvr.rollout.task import Task
from plain_rlvr.settings import Args

TextOrIds = str | Sequence[int] | Tensor
"""Text, or token ids."""


@dataclass(frozen=True)
class SamplingOptions:
    """How the responses of one call are sampled."""

    group_size: int
    temperature: float
    max_new_tokens: int
    top_p: float = 1.0
    prefixes: Sequence[Tensor] = ()  # none, or one for each problem

    def describe(self) -> dict[str, Any]:
        """Return the options as JSON values for the step's record, with a hash in place of the prefixes."""
        return vars(self) | {"prefixes": describe_tokens(self.prefixes)}


def describe_tokens(given: Sequence[Tensor]) -> str | None:
    return source_code.digest_json([ids.tolist() for ids in given]) if given else None


def of_call(
    args: Args, task: Task, problems: int | Sequence[Problem], prefixes: Sequence[TextOrIds] | None, **settings: Any
) -> SamplingOptions:
    """Check a `rollout` call's arguments and return its options. A setting left at None takes its flag's value."""
    flags = SamplingOptions(args.group_size, args.temperature, args.max_new_tokens)
    given = replace(flags, **{name: value for name, value in settings.items() if value is not None})
    size, temperature, limit = given.group_size, given.temperature, given.max_new_tokens
    require(isinstance(size, numbers.Integral) and size > 0, f"group_size is {size!r}; give a whole number from 1 up")
    require(0 <= temperature < math.inf, f"temperature is {temperature}; give 0, which is greedy, or more")
    require(
        isinstance(limit, numbers.Integral) and 0 < limit <= args.max_new_tokens,
        f"max_new_tokens is {limit!r}; give a whole number from 1 to --max-new-tokens {args.max_new_tokens}",
    )
    options = SamplingOptions(int(size), float(temperature), int(limit))
    if not isinstance(problems, Sequence):
        require(prefixes is None, "prefixes need a list of problems, not a count")
        require(
            options == flags or not args.rollout_budget,
            "under --rollout-budget the waiting groups have the flags' settings; give rollout a list of problems",
        )
    if not isinstance(problems, Sequence) or prefixes is None:
        return options
    require(task.turns.limit == 1, "prefixes cannot be used with several turns; set --max-turns 1")
    encoded = _encode(task, problems, prefixes, "prefixes", ending=[])
    for ids in encoded:
        too_long = f"a prefix of {len(ids)} tokens leaves no room, since it counts against the limit of {limit}"
        require(len(ids) < limit, too_long)
        require(set(task.stop_ids).isdisjoint(ids[-1:].tolist()), "a prefix ends with a stop token; leave that out")
    return replace(options, prefixes=encoded)


def responses_from(args: Args, task: Task, problems: Sequence[Problem], texts: Sequence[TextOrIds]) -> list[Response]:
    """Make an unscored response from each text. A text over --max-new-tokens is truncated, as a sample would be."""
    require(not task.turns.has_env, "from_texts cannot be used with an Env, which scores a response turn by turn")
    limit = args.max_new_tokens
    ending = prompts.end_of_turn(task.tokenizer, task.chat) or task.stop_ids[:1]
    responses = []
    for problem, ids in zip(problems, _encode(task, problems, texts, "texts", ending), strict=True):
        require(len(ids), "from_texts got an empty tensor of ids")
        (response,) = new_group(problem, torch.tensor(task.encode(problem)), [0], limit, on_policy=False)
        response.extend(ids[:limit], torch.zeros(len(ids[:limit])))
        response.ended = True
        response.truncated = len(ids) >= limit and int(ids[limit - 1]) not in task.stop_ids
        responses.append(response)
    if truncated := sum(response.truncated for response in responses):
        warn(f"from_texts truncated {truncated} of {len(responses)} texts at --max-new-tokens {limit}")
    return responses


def _encode(
    task: Task, problems: Sequence[Problem], given: Sequence[TextOrIds], name: str, ending: list[int]
) -> list[Tensor]:
    """Tokenise each text in `given` and append `ending`. Token ids stay as they are. Errors call the list `name`."""
    is_list = not isinstance(given, str) and len(given) == len(problems)
    require(is_list, f"{name} must be a list, with one for each problem")
    encoded = []
    for problem, item in zip(problems, given, strict=True):
        tokens = prompts.encode_own_words(item, task.tokenizer, task.chat) + ending if isinstance(item, str) else item
        if not _are_ids(tokens, task.vocab_size):
            question = problem.question[:60]
            raise user_error(f"{name} has {item!r:.80} for the problem {question!r}; give text or token ids")
        encoded.append(torch.as_tensor(tokens).to("cpu", torch.int32, copy=True))
    return encoded


def _are_ids(tokens: Any, vocab_size: int) -> bool:
    try:
        ids = torch.as_tensor(tokens)
    except (TypeError, ValueError, RuntimeError):  # such as the None of an empty cell, or chat messages
        return False
    is_whole = not ids.numel() or not (ids.is_floating_point() or ids.dtype == torch.bool)
    return ids.dim() == 1 and is_whole and bool(((ids >= 0) & (ids < vocab_size)).all())
