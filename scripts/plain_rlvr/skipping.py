"""Find the responses that cannot change a gradient, by reading the loss's autograd graph. In doubt, a response can.

A response with advantage 0 adds nothing to the policy loss, so it need not be run. But that stops being true when
someone adds a loss term. So a response is skipped only if every term of the loss, as the script really computed it on
other responses, has a factor that is 0 for this one.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

_ZERO_IF_ALL_INPUTS_ARE = {"Add", "Sub", "Neg", "Sum", "Maximum", "Minimum", "Where", "ToCopy"}


class Factors:
    """The per-response numbers that went into one micro-batch's loss, such as advantages and loss weights."""

    def __init__(self, responses: int) -> None:
        self._none = torch.zeros(responses, dtype=torch.bool)
        self._zeros: dict[Any, Tensor] = {}  # a factor's node in the graph, and the responses [B] for which it is 0

    def track(self, per_token: Tensor, per_response: Tensor) -> Tensor:
        """The same numbers as `per_token`, which repeats `per_response`, with a node of their own in the graph."""
        if per_token.requires_grad or not per_token.is_floating_point() or per_response.dim() != 1:
            return per_token
        tracked = per_token.requires_grad_().clone()
        if tracked.grad_fn:
            self._zeros[tracked.grad_fn] = per_response.cpu() == 0
        return tracked

    def vanishes(self, losses: list[Tensor]) -> Tensor:
        """The responses [B] for which all these computations are 0 whatever the model gives."""
        return functools.reduce(operator.and_, [self._vanishes(loss.grad_fn) for loss in losses] or [self._none])

    def _vanishes(self, node: Any) -> Tensor:
        if node in self._zeros:
            return self._zeros[node]
        operation = node.name().partition("Backward")[0] if node else "a constant"
        if operation == "Div":
            return self._vanishes(node.next_functions[0][0])
        if operation != "Mul" and operation not in _ZERO_IF_ALL_INPUTS_ARE:
            return self._none
        inputs = (self._vanishes(source) for source, _ in node.next_functions)
        return functools.reduce(operator.or_ if operation == "Mul" else operator.and_, inputs)
