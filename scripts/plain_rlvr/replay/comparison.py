"""Whether a step agrees within rounding, stage by stage. All limits are here, and docs/replay.md has the errors."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The largest relative errors that rounding explains.

    Rounding turns a vector a little and hardly changes its size, while most faults do change that. So each pair has one
    limit for the size and one for the direction.
    """

    annotation: float
    small_annotation: float  # one whose numbers are smaller, as a KL penalty's alone, has its error relative to this
    flipped: float  # the share of a true-or-false annotation
    first_gradient: tuple[float, float]
    later_gradients: tuple[float, float]  # together. By then the two sets of weights differ
    change: tuple[float, float]  # AdamW gives a gradient that is only noise a step of full size


LIMITS = {
    "float32": Limits(
        annotation=1e-3,
        small_annotation=1e-3,
        flipped=0.002,
        first_gradient=(1e-3, 1e-3),
        later_gradients=(0.01, 0.05),
        change=(0.01, 0.05),
    ),
    "bfloat16": Limits(
        annotation=0.25,
        small_annotation=0.05,
        flipped=0.3,
        first_gradient=(0.1, 0.3),
        later_gradients=(0.2, 0.7),
        change=(0.1, 0.7),
    ),
}
_DEVIATIONS = 5.0
_DRIFT = 0.5
_HEAVIEST_TOKEN = 10  # times the mean token's part of a gradient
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
    """None if the stage cannot be judged."""
    unit: str = "relative error"

    @property
    def fails(self) -> bool:
        return self.limit is not None and not self.error <= self.limit

    def __str__(self) -> str:
        number = f"{self.error:7}" if isinstance(self.error, int) else f"{self.error:7.1e}"
        line = f"{self.stage:44}  {number} {self.unit}"
        if self.limit is None:
            return f"not judged  {line} (rounding may have decided it)"
        verdict = "DIFFERS" if self.fails else "ok"
        limit = self.limit if isinstance(self.limit, int) else f"{self.limit:.2g}"
        return f"{verdict:12}{line} (limit {limit})" if self.limit else f"{verdict:12}{line}"


def count(stage: str, wrong: int, total: int, allowed: int | None = 0) -> Finding:
    return Finding(stage, wrong, allowed, f"of {total} differ")


# ---- Tokens. `rounding` is the mean error of the plain model's own log-probs in bf16, or 0 for a run in fp32. ----


def logprob_gap(gap: float, rounding: float, tokens: int) -> Finding:
    return Finding("sampler's log-probs", gap, _largest_gap(rounding, tokens), "per token")


def redrawn(differing: int, rounding: float, tokens: int) -> Finding:
    """Judge how many tokens the same random numbers draw otherwise. Each does with a chance of about the gap."""
    expected = _largest_gap(rounding, tokens) * tokens
    allowed = expected + 3 * math.sqrt(expected) + 3 if rounding else expected + 1
    return count("tokens, drawn again", differing, tokens, int(allowed))


def surprise(excess: float, variance: float, rounding: float, tokens: int) -> Finding:
    """Judge the sum of log-prob plus entropy, whose mean is 0 if the tokens were drawn from the model.

    The 4 keeps one rare token among a few sure ones from being many deviations. The last term does the same for a bias
    of the size of rounding, over very many tokens.
    """
    deviations = abs(excess) / math.sqrt(variance + 4 + (tokens * rounding / _DEVIATIONS) ** 2)
    return Finding("tokens' surprise", deviations, _DEVIATIONS, "deviations off")


def coincidence(nats: float, pairs: int) -> Finding:
    """Judge the least likely start that two responses share. Chance passes the limit less than once in a million."""
    return Finding("tokens that two share", nats, math.log(1e6 * pairs), "nats")


def _largest_gap(rounding: float, tokens: int) -> float:
    return max(1e-3, rounding * (3 + 20 / math.sqrt(tokens)))


# ---- The update ----


def starting_weights(recorded: dict[str, Any], found: dict[str, Any]) -> Iterator[Finding]:
    for name in sorted(recorded["probes"].keys() | found["probes"].keys()):
        if name.endswith("/before"):
            error = _relative_error(recorded["probes"].get(name), found["probes"].get(name))
            yield Finding(f"{name.partition('/')[0]} at the start", error, _SAME_WEIGHTS)


def stages(
    recorded: dict[str, Any], found: dict[str, Any], limits: Limits, usual_norm: Callable[[str], float]
) -> list[Finding]:
    """Compare the annotations, and then each model's gradients and the change in its weights."""
    numbers = [count("lists of the batch's responses", 1, 1)] if recorded["batch"] != found["batch"] else []
    marks: list[Finding] = []  # of true-or-false annotations, which the updates make
    updates: list[Finding] = []
    flipped = 0.0  # √k / N, where k of N tokens are clipped, or the like, in only one of the two
    can_judge = True  # until an annotation was mostly rounding, which whitening may have magnified
    for name in recorded["annotations"] | found["annotations"]:
        theirs, ours = recorded["annotations"].get(name), found["annotations"].get(name)
        if theirs is not None and ours is not None and theirs.dtype == torch.bool and theirs.shape == ours.shape:
            differing = int((theirs != ours).sum())
            flipped = max(flipped, math.sqrt(differing) / max(1, len(ours)))
            allowed = max(1, int(limits.flipped * len(ours)))  # one may lie on a boundary
            marks.append(count(name, differing, len(ours), allowed))
        else:
            error = _relative_error(theirs, ours, least=limits.small_annotation)
            numbers.append(Finding(name, error, limits.annotation if can_judge else None))
            can_judge &= not error <= limits.annotation < _relative_error(theirs, ours)
    has_signal = "advantage" not in found["annotations"] or bool(found["annotations"]["advantage"].any())
    for model in sorted({name.partition("/")[0] for name in recorded["probes"] | found["probes"]}):
        usual = usual_norm(model) if has_signal else max(1.0, usual_norm(model))  # the run may never have had any
        updates += _updates(model, recorded["probes"], found["probes"], limits, usual, flipped)
    if not can_judge:
        updates = [replace(finding, limit=None) for finding in updates]
    if any(finding.limit is None for finding in updates):
        marks = [replace(finding, limit=None) for finding in marks]
    # One token's part of a small mini-batch can raise a limit so far that no relative error could pass it.
    return numbers + [replace(x, limit=None) if (x.limit or 0) >= 1 else x for x in updates] + marks


def _updates(
    model: str, recorded: dict[str, Tensor], found: dict[str, Tensor], limits: Limits, usual_norm: float, flipped: float
) -> Iterator[Finding]:
    their_norms = recorded.get(f"{model}/norms", torch.zeros(0)).tolist()
    our_norms = found.get(f"{model}/norms", torch.zeros(0)).tolist()
    updates = len(their_norms)
    if updates != len(our_norms):
        yield count(f"{model}'s updates", abs(updates - len(our_norms)), updates)
        return
    small = _SMALL_GRADIENT * max([usual_norm, *filter(math.isfinite, our_norms)])
    slack = _HEAVIEST_TOKEN * flipped * max(0, updates - 1)
    later = [limit + slack for limit in limits.later_gradients]
    change = limits.change[0] + min(slack, 0.1), limits.change[1] + slack  # AdamW keeps the size of its steps
    can_judge = True  # until a gradient was mostly rounding, which the optimizer may have magnified to a full step

    def gradients(stage: str, part: slice, pair: Sequence[float]) -> Iterator[Finding]:
        nonlocal can_judge
        largest = max(*their_norms[part], *our_norms[part])
        weight = largest / small if largest < small else 1
        size = _relative_error(recorded[f"{model}/norms"][part], found[f"{model}/norms"][part])
        turn = _turn(recorded[f"{model}/gradients"][part], found[f"{model}/gradients"][part])
        yield Finding(f"{stage}, size", weight * size, pair[0] if can_judge else None)
        yield Finding(f"{stage}, direction", weight * turn, pair[1] if can_judge else None)
        can_judge &= weight == 1 or (size <= pair[0] and turn <= pair[1])

    first = 0
    while first < updates and our_norms[first] < _NO_GRADIENT and not any(our_norms[:first]):
        limit = limits.first_gradient[1] if can_judge else None
        yield Finding(f"{model} gradient {first + 1}", their_norms[first], limit, "is its norm, for 0")
        can_judge &= their_norms[first] == our_norms[first]
        first += 1
    if first < updates:
        yield from gradients(f"{model} gradient {first + 1}", slice(first, first + 1), limits.first_gradient)
    if first + 1 < updates:
        yield from gradients(f"{model}'s later gradients", slice(first + 1, None), later)
    if all(f"{model}/after" in probes for probes in (recorded, found)):
        was, now = (probes[f"{model}/after"] - probes[f"{model}/before"] for probes in (recorded, found))
        size = _relative_error(was.abs().sum(), now.abs().sum())
        yield Finding(f"{model}'s change, size", size, change[0] if can_judge else None)
        yield Finding(f"{model}'s change, direction", _turn(was, now, order=1), change[1] if can_judge else None)
        drift = _drift(was, now, found[f"{model}/before"])
        yield Finding(f"{model}'s change, decay", drift, _DRIFT if can_judge else None, "of the weights drift")


def _turn(theirs: Tensor, ours: Tensor, order: int = 2) -> float:
    """Return the relative error between two vectors that are scaled to the same size. 0 has no direction."""
    sizes = [x[x.isfinite()].double().norm(order) for x in (theirs, ours)]
    return _relative_error(theirs / sizes[0], ours / sizes[1], order) if all(sizes) else 0.0


def _drift(theirs: Tensor, ours: Tensor, weights: Tensor) -> float:
    """Return by what share more of the errors point towards 0 than away from it, or the reverse.

    A weight decay is too small a part of the change to show in its size, but it moves every weight the same way.
    """
    errors = (theirs - ours).nan_to_num(0)
    return abs(float((errors.sign() * weights.sign() * (errors.abs() > 1e-4 * ours.abs())).mean()))


def _relative_error(theirs: Tensor | None, ours: Tensor | None, order: int = 2, least: float = 0) -> float:
    """Return ‖theirs − ours‖ over the larger of their norms, or over that of numbers that are all `least`.

    Numbers that are not finite must be so in both.
    """
    if theirs is None or ours is None or theirs.shape != ours.shape or not theirs.isfinite().equal(ours.isfinite()):
        return math.inf
    theirs, ours = (x[x.isfinite()].double() for x in (theirs, ours))
    difference = float((theirs - ours).norm(order))
    size = float(max(theirs.norm(order), ours.norm(order), least * len(ours) ** (1 / order)))
    return difference and difference / size
