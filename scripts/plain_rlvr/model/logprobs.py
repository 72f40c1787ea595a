"""Log-probs and entropies, computed in chunks. They equal those of the full [T, V] logits, which are never held."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from plain_rlvr.distributed.devices import is_accelerator
from plain_rlvr.model import cpu

LOGITS_PER_CHUNK = 2**27
_SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")


def has_plain_head(lm: Any) -> bool:
    """Tell whether the LM head has no bias, scale or soft cap. Only then can the logits be computed in chunks."""
    is_capped = any(getattr(lm.config, name, None) for name in _SOFT_CAPS)
    is_scaled = any(getattr(lm.config, name, None) not in (None, 1) for name in _SCALES)
    return lm.get_output_embeddings().bias is None and not is_capped and not is_scaled


class ChunkedLogprobs(torch.autograd.Function):
    """Log-probs and entropies [T] from hidden states [T, H], with one slice of the vocabulary's logits at a time."""

    @staticmethod
    def chunks(
        hidden: Tensor, head: Tensor, targets: Tensor, temperature: float
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Yield each vocabulary slice, its logits [T, slice], each target's column [T, 1], and whether it is inside."""
        max_logits = LOGITS_PER_CHUNK if is_accelerator(hidden.device) else cpu.LOGITS_PER_CHUNK
        size = 256 * max(1, max_logits // 256 // max(1, len(hidden)))
        for start in range(0, len(head), size):
            logits = (hidden @ head[start : start + size].T).float().div_(temperature)
            column = (targets[:, None] - start).clamp(0, logits.shape[1] - 1)
            yield slice(start, start + size), logits, column, column + start == targets[:, None]

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        # An online softmax. `top` is the largest logit so far, z = logits − top, total = Σ exp(z) and
        # moment = Σ z exp(z). All but z are [T, 1].
        chosen, total, moment = hidden.new_zeros(3, len(hidden), 1, dtype=torch.float32)
        top = torch.full_like(total, -1e30)
        for _, logits, column, in_chunk in ChunkedLogprobs.chunks(hidden, head, targets, temperature):
            chosen += logits.gather(1, column) * in_chunk
            old_top, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
            z, shift = logits.sub_(top), old_top - top
            exp_z = z.exp()
            moment = (moment + shift * total) * shift.exp() + z.mul_(exp_z).sum(1, keepdim=True)
            total = total * shift.exp() + exp_z.sum(1, keepdim=True)
        logprobs, entropy = chosen - top - total.log(), total.log() - moment / total
        ctx.save_for_backward(hidden, head, targets, top + total.log(), entropy)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        return logprobs[:, 0].clone(), entropy[:, 0].clone()  # views would break FSDP2 and in-place edits

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, head, targets, logsumexp, entropy = ctx.saved_tensors
        grad_chosen = torch.zeros_like(entropy) if grad_logprobs is None else grad_logprobs[:, None] / ctx.temperature
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_head = torch.empty_like(head) if ctx.needs_input_grad[1] else None
        for chunk, logits, column, in_chunk in ChunkedLogprobs.chunks(hidden, head, targets, ctx.temperature):
            # With respect to the scaled logits, d logprob = onehot(target) − p and d entropy = −p (log p + entropy).
            logprobs, factor = logits.sub_(logsumexp), grad_chosen
            if grad_entropy is not None:
                factor = factor + grad_entropy[:, None] / ctx.temperature * (logprobs + entropy)
            grad = logprobs.exp_().mul_(-factor)
            grad = grad.scatter_add_(1, column, grad_chosen * in_chunk).to(head.dtype)
            grad_hidden += grad @ head[chunk]
            if grad_head is not None:
                grad_head[chunk] = grad.T @ hidden
        return grad_hidden, grad_head, None, None
