"""Losses that several methods share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stages.models.method import Gather, Loss
from stages.models.precision import active_dtype

LOGITS_PER_CHUNK = {"cpu": 1 << 21, "cuda": 1 << 28}


def contrastive_loss(images_BD: Tensor, texts_BD: Tensor, valid_B: Tensor, gather: Gather) -> Loss:
    """Image-to-text plus text-to-image, for this worker's rows. One side is already scaled."""
    everything = gather(torch.cat([images_BD, texts_BD, valid_B[:, None]], dim=1))
    images_ND, texts_ND = everything[:, :-1].chunk(2, dim=1)
    # Finite, so that a batch with no valid sample still gives finite gradients.
    hidden_N = (everything[:, -1].detach() - 1) * 1e4
    to_texts = torch.addmm(hidden_N, images_BD, texts_ND.T).logsumexp(1)
    to_images = torch.addmm(hidden_N, texts_BD, images_ND.T).logsumexp(1)
    per_sample = to_texts + to_images - 2 * (images_BD * texts_BD).sum(1)
    return Loss((per_sample * valid_B).sum(), valid_B.sum())


def sigmoid_loss(
    images_BD: Tensor, texts_BD: Tensor, valid_B: Tensor, bias_B: Tensor, gather: Gather
) -> Loss:
    """SigLIP's: each of this worker's images says yes to its own text and no to every other."""
    everything = gather(torch.cat([texts_BD, valid_B[:, None]], dim=1))
    logits = torch.addmm(bias_B[:, None], images_BD, everything[:, :-1].T)
    # Saying yes to a logit x costs x less than saying no.
    own = (images_BD * texts_BD).sum(1) + bias_B
    per_sample = F.softplus(logits) @ everything[:, -1].detach() - own
    return Loss((per_sample * valid_B).sum(), valid_B.sum())


def token_loss(states_TD: Tensor, head_VD: Tensor, targets_T: Tensor, counted_T: Tensor) -> Tensor:
    """The summed cross-entropy of the counted tokens."""
    return _TokenLoss.apply(states_TD, head_VD, targets_T, counted_T, torch.is_grad_enabled())


class _TokenLoss(torch.autograd.Function):
    """Forms the gradients chunk by chunk in the forward pass, so the logits are never all held."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, head: Tensor, targets: Tensor, counted: Tensor, learning: bool
    ) -> Tensor:
        device, dtype = states.device.type, active_dtype(head)
        weights, total = head.to(dtype), head.new_zeros(())
        state_gradients, head_gradient = [], torch.zeros_like(head)
        rows = max(256, LOGITS_PER_CHUNK[device] // len(head))
        chunks = zip(
            states.to(dtype).split(rows), targets.split(rows), counted.split(rows), strict=True
        )
        for chunk, target, count in chunks:
            p = (chunk @ weights.T).to(head.dtype).softmax(1)
            p_target = p.gather(1, target[:, None])
            total -= (p_target[:, 0].clamp_min(1e-37).log() * count).sum()
            if learning:
                error = p.scatter_(1, target[:, None], p_target - 1).to(dtype)
                count = count[:, None].to(dtype)
                state_gradients.append(error @ weights * count)
                head_gradient += error.T @ (chunk * count)
        if learning:
            ctx.save_for_backward(torch.cat(state_gradients), head_gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        state_gradient, head_gradient = ctx.saved_tensors
        return state_gradient.to(scale.dtype) * scale, head_gradient * scale, None, None, None
