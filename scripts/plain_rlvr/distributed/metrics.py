"""The numbers that a step logs. Their means and totals do not depend on how ranks and micro-batches split the work."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from plain_rlvr.distributed.ranks import Ranks


class Metrics:
    """What this rank has logged since the last `collect`."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor | float] = defaultdict(float)
        self._counts: dict[str, Tensor | int] = defaultdict(int)
        self._totals: dict[str, float] = defaultdict(int)

    def log(self, name: str, value: float | Tensor, where: Tensor | None = None) -> None:
        """Add to a metric. The step reports the mean of all the numbers given, over all calls and ranks."""
        numbers = torch.as_tensor(value, dtype=torch.float64).detach()
        self._sums[name] += (numbers if where is None else numbers.where(where, 0)).sum()
        self._counts[name] += numbers.numel() if where is None else where.expand_as(numbers).sum()

    def mean(self, name: str) -> float:
        """The mean of what this rank has logged under a name in this step, or NaN if that is nothing."""
        return float(self._sums[name]) / int(self._counts[name]) if self._counts[name] else math.nan

    def count(self, name: str, amount: float) -> None:
        """Add to a metric that the step reports as a total. Where ranks differ, the largest total counts."""
        self._totals[name] += amount

    def take(self, name: str) -> float:
        """Remove a total from the step's metrics, and return it."""
        return self._totals.pop(name)

    def collect(self, ranks: Ranks) -> dict[str, float]:
        """Reduce the metrics across ranks, and reset them. Every rank must call this."""
        sums_and_counts = {name: (float(self._sums[name]), int(count)) for name, count in self._counts.items() if count}
        means, totals = zip(*ranks.gather((sums_and_counts, self._totals)), strict=True)
        for table in (self._sums, self._counts, self._totals):
            table.clear()
        metrics = {name: max(rank.get(name, 0) for rank in totals) for name in set().union(*totals)}
        for name in set().union(*means):
            sums, counts = zip(*(rank[name] for rank in means if name in rank), strict=True)
            metrics[name] = sum(sums) / sum(counts)
        return metrics
