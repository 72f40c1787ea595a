"""Whether two records of one step agree within rounding, stage by stage. docs/replay.md has the measured errors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The largest errors that rounding explains."""

    logprobs: float  # per token; the others are relative
    annotation: float
    flipped: float  # the share of a true-or-false annotation
    first_gradient: float
    later_gradients: float  # together: by then the two sets of weights differ, and a token may be clipped in only one
    change: float  # AdamW gives a gradient that is only noise a step of full size


LIMITS = {
    "float32": Limits(
        logprobs=1e-3, annotation=1e-3, flipped=0.02, first_gradient=1e-3, later_gradients=0.05, change=0.05
    ),
    "bfloat16": Limits(
        logprobs=0.1, annotation=0.25, flipped=0.15, first_gradient=0.3, later_gradients=0.7, change=0.7
    ),
}
_SAME_WEIGHTS = 1e-6
_NO_GRADIENT = 1e-6  # a norm
# Of the run's usual norm. A smaller gradient, such as a KL term's alone, is a difference of nearly equal numbers and
# has the rounding of a larger one. Its error is taken relative to this size.
_SMALL_GRADIENT = 0.1


@dataclass(frozen=True)
class Finding:
    stage: str
    error: float
    limit: float | None
    """None if the stage cannot be judged, and infinite if it is judged together with others."""
    unit: str = "relative error"

    @property
    def fails(self) -> bool:
        return self.limit is not None and not self.error <= self.limit

    def __str__(self) -> str:
        line = f"{self.stage:30}{self.error:7.1e} {self.unit}"
        if self.limit is None:
            return f"not judged {line} (after a gradient that was only rounding)"
        if self.limit == math.inf:
            return f"{'':11}{line}"
        verdict = "DIFFERS" if self.fails else "ok"
        return f"{verdict:11}{line} (limit {self.limit:g})"


def starting_weights(recorded: dict[str, Any], found: dict[str, Any]) -> Iterator[Finding]:
    for name in sorted(recorded["probes"].keys() | found["probes"].keys()):
        if name.endswith("/before"):
            error = _relative_error(recorded["probes"].get(name), found["probes"].get(name))
            yield Finding(f"{name.partition('/')[0]} at the start", error, _SAME_WEIGHTS)


def stages(
    recorded: dict[str, Any], found: dict[str, Any], limits: Limits, usual_norm: Callable[[str], float]
) -> Iterator[Finding]:
    """Compare the annotations, and then each model's gradients and the change in its weights."""
    if recorded["batch"] != found["batch"]:
        yield Finding("responses in the batch", 1, 0, "differ")
    for name in recorded["annotations"] | found["annotations"]:
        theirs, ours = recorded["annotations"].get(name), found["annotations"].get(name)
        if theirs is not None and ours is not None and theirs.dtype == torch.bool and theirs.shape == ours.shape:
            flipped, count = int((theirs != ours).sum()), max(1, len(ours))
            yield Finding(name, flipped / count, max(limits.flipped, 1 / count), "differ")  # one may lie on a boundary
        else:
            yield Finding(name, _relative_error(theirs, ours), limits.annotation)
    for model in sorted({name.partition("/")[0] for name in recorded["probes"] | found["probes"]}):
        yield from _updates(model, recorded["probes"], found["probes"], limits, usual_norm(model))


def _updates(
    model: str, recorded: dict[str, Tensor], found: dict[str, Tensor], limits: Limits, usual_norm: float
) -> Iterator[Finding]:
    their_norms = recorded.get(f"{model}/norms", torch.zeros(0)).tolist()
    our_norms = found.get(f"{model}/norms", torch.zeros(0)).tolist()
    count = len(their_norms)
    if count != len(our_norms):
        yield Finding(f"{model}'s number of updates", len(our_norms), -1, f"against {count} recorded")
        return
    can_judge = True
    later_limit = limits.later_gradients if count == 2 else math.inf  # several are judged together, below

    def error(updates: slice) -> float:
        names = f"{model}/gradients", f"{model}/norms"
        relative = max(_relative_error(recorded[name][updates], found[name][updates]) for name in names)
        size = max(*their_norms[updates], *our_norms[updates])
        small = _SMALL_GRADIENT * usual_norm
        return relative * size / small if size < small else relative

    for update, (theirs, ours) in enumerate(zip(their_norms, our_norms, strict=True)):
        stage = f"{model} gradient {update + 1}"
        limit = limits.first_gradient if update == 0 else later_limit
        if ours < _NO_GRADIENT and not any(our_norms[:update]):
            # What the run computed can only be rounding, and the optimizer may have magnified that to a full step.
            yield Finding(stage, theirs, limits.first_gradient if can_judge else None, "is its norm, for 0")
            can_judge &= theirs == ours
        else:
            yield Finding(stage, error(slice(update, update + 1)), limit if can_judge else None)
    if count > 2:
        stage = f"{model} gradients 2 to {count}"
        yield Finding(stage, error(slice(1, None)), limits.later_gradients if can_judge else None)
    if all(f"{model}/after" in probes for probes in (recorded, found)):
        was, now = (probes[f"{model}/after"] - probes[f"{model}/before"] for probes in (recorded, found))
        yield Finding(f"{model}'s change", _relative_error(was, now, order=1), limits.change if can_judge else None)


def _relative_error(theirs: Tensor | None, ours: Tensor | None, order: int = 2) -> float:
    """Return ‖theirs − ours‖ over the larger of their norms. Numbers that are not finite must be so in both."""
    if theirs is None or ours is None or theirs.shape != ours.shape or not theirs.isfinite().equal(ours.isfinite()):
        return math.inf
    theirs, ours = (x[x.isfinite()].double() for x in (theirs, ours))
    difference = float((theirs - ours).norm(order))
    return difference and difference / float(max(theirs.norm(order), ours.norm(order)))
