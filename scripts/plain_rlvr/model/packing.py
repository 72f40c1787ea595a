"""Sequence packing and load balancing: which rank runs each response, and in which micro-batch.

Every response is run exactly once, so the number of ranks and the token budget change a gradient only by rounding.
A row of a batch is one response, and the responses of a group share one `prompt_ids` tensor.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class Packable(Protocol):
    """What packing needs to know of a response."""

    prompt_ids: Tensor
    ids: Tensor

    @property
    def length_with_replies(self) -> int: ...
    def with_replies(self) -> tuple[Tensor, Tensor]: ...


class PackedRow:
    """One packed sequence: each prompt once, then its responses, whose positions continue the prompt's.

    `is_target` runs over the tokens of all responses. Where it is False, a token is only context and gets no output.
    """

    def __init__(
        self, groups: Iterable[tuple[Tensor, list[Tensor]]], device: torch.device, is_target: Tensor | None = None
    ) -> None:
        ids, positions, segments = [], [], []
        predictors, targets = [torch.arange(0)], [torch.arange(0)]
        end = 0
        for prompt, responses in groups:
            ids.append(prompt)
            positions.append(torch.arange(len(prompt)))
            segments.append((len(prompt), True))
            end += len(prompt)
            last_of_prompt = torch.tensor([end - 1])
            for response in responses:
                # The one shift: token t is predicted from the position before it, so the last token is no input.
                inputs = len(response) - 1
                ids.append(response[:inputs])
                positions.append(torch.arange(inputs) + len(prompt))
                segments += [(inputs, False)] if inputs else []
                predictors += [last_of_prompt, torch.arange(end, end + inputs)]
                targets.append(response)
                end += inputs
        self.ids, self.positions = (torch.cat(x)[None].to(device, torch.int64) for x in (ids, positions))
        kept = slice(None) if is_target is None else is_target
        # [T] each: the position that predicts a token, and that token.
        self.predictors, self.targets = (torch.cat(x)[kept].to(device, torch.int64) for x in (predictors, targets))
        self.segments = segments


class PackedResponses(PackedRow):
    """Some sorted rows of a batch as one packed sequence. `lengths` [B] counts each response's sampled tokens."""

    def __init__(self, responses: Sequence[Packable], lengths: Tensor, rows: list[int], device: torch.device) -> None:
        tokens = {row: responses[row].with_replies() for row in rows}
        groups = [(responses[own[0]].prompt_ids, [tokens[row][0] for row in own]) for own in by_prompt(responses, rows)]
        is_sampled = torch.cat([tokens[row][1] for row in rows]) if rows else None
        super().__init__(groups or [(torch.arange(1), [])], device, is_sampled)
        index = torch.tensor(rows, dtype=torch.int64)
        self.device, self.lengths = device, lengths[index]
        self.owners = index.repeat_interleave(self.lengths)
        """Each token's response [T]."""
        shifts = lengths.cumsum(0)[index] - self.lengths.cumsum(0)
        self.places = torch.arange(len(self.owners)) + shifts.repeat_interleave(self.lengths)
        """Each token's place among the batch's N [T]."""


def deal(sizes: Sequence[int], parts: int) -> list[list[int]]:
    """Partition the indices of `sizes` into parts of nearly equal total size."""
    size, owner = np.array(sizes, dtype=np.int64), np.zeros(len(sizes), dtype=np.int64)
    heap = [(0, part) for part in range(parts)]
    for item in np.argsort(-size, kind="stable").tolist():  # the largest first, to the lightest part
        load, owner[item] = heap[0]
        heapq.heapreplace(heap, (load + sizes[item], heap[0][1]))
    while len(sizes) > parts:  # then the best swap with the lightest or heaviest part, while one evens the loads
        loads = np.bincount(owner, size, parts)
        if loads.max() <= 1.01 * loads.min():
            break
        extreme = np.flatnonzero((loads[owner] == loads.min()) | (loads[owner] == loads.max()))
        moved = size[extreme, None] - size
        gain = moved * (loads[owner[extreme], None] - loads[owner] - moved)
        if gain.max() <= 0:
            break
        first, second = np.unravel_index(gain.argmax(), gain.shape)
        owner[extreme[first]], owner[second] = owner[second], owner[extreme[first]]
    return [np.flatnonzero(owner == part).tolist() for part in range(parts)]


def by_prompt(responses: Sequence[Packable], rows: Iterable[int]) -> list[list[int]]:
    return [list(run) for _, run in itertools.groupby(rows, lambda row: id(responses[row].prompt_ids))]


def token_count(responses: Sequence[Packable], rows: Iterable[int]) -> int:
    """What sorted rows cost to run together."""
    return sum(
        len(responses[group[0]].prompt_ids) + sum(responses[row].length_with_replies for row in group)
        for group in by_prompt(responses, rows)
    )


def pack(responses: Sequence[Packable], rows: list[int], budget: int, copy_cost: float = 0) -> list[list[int]]:
    """Split sorted rows into micro-batches of at most `budget` tokens. A longer response gets one of its own.

    A group joins a partly filled micro-batch only if all of it fits, or enough to be worth a copy of its prompt.
    Attention keeps a copy of the prompt's keys and values per response, which counts as `copy_cost` of the prompt.
    """
    runs: list[list[int]] = []
    room = 0.0
    for group in by_prompt(responses, rows):
        prompt = len(responses[group[0]].prompt_ids)
        costs = [responses[row].length_with_replies + prompt * copy_cost for row in group]
        joins = room >= min(prompt + sum(costs), 4 * prompt)
        room = room - prompt if joins else 0
        for row, cost in zip(group, costs, strict=True):
            if cost > room:
                runs.append([])
                room = budget - prompt
            runs[-1].append(row)
            room -= cost
    return runs


def partition(responses: Sequence[Packable], rows: list[int], ranks: int) -> list[list[int]]:
    """Each rank's rows, in even token loads. Groups stay whole if loads are then within 5%, and are split otherwise."""
    groups, mean_load = by_prompt(responses, rows), token_count(responses, rows) // ranks
    for limit in (2 * mean_load, mean_load // 4, 0):
        pieces = [piece for group in groups for piece in pack(responses, group, limit)]
        parts = deal([token_count(responses, piece) for piece in pieces], ranks)
        shares = [sorted(row for index in part for row in pieces[index]) for part in parts]
        loads = [token_count(responses, share) for share in shares]
        if max(loads) <= 1.05 * min(loads):
            break
    return shares


def in_lockstep(
    responses: Sequence[Packable], rows: list[int], ranks: int, budget: int, copy_cost: float
) -> list[list[list[int]]]:
    """Rounds of one micro-batch per rank, for FSDP2, where all ranks wait for the largest micro-batch of each round.

    The rows are partitioned into as few even micro-batches as the budget allows, and those of like size run together.
    """
    most = math.ceil(len(rows) / ranks)
    rounds = min(math.ceil(token_count(responses, rows) / ranks / budget), most) if budget else most
    while True:
        shares = partition(responses, rows, max(rounds, 1) * ranks) if rounds < most else [[row] for row in rows]
        if all(len(pack(responses, share, budget, copy_cost)) <= 1 for share in shares):
            break
        rounds += 1 + rounds // 8
    shares = sorted(filter(None, shares), key=lambda share: -token_count(responses, share)) or [[]]
    shares += [[]] * (-len(shares) % ranks)
    return [shares[start : start + ranks] for start in range(0, len(shares), ranks)]


def requests_by_engine(prompt_lengths: Sequence[int], max_new_tokens: int, engines: int) -> list[list[int]]:
    """Which responses each engine samples, given the length of each one's prompt.

    A group's responses have like lengths, so the engines take turns. Then each reads every prompt, though, so they
    take blocks instead where prompts are long beside responses.
    """
    rows = np.arange(len(prompt_lengths))
    if 4 * sum(prompt_lengths) > len(rows) * max_new_tokens:
        return [block.tolist() for block in np.array_split(rows, engines)]
    return [rows[engine::engines].tolist() for engine in range(engines)]
