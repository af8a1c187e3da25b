"""A model's own loss, without ever holding all the logits of a long sequence."""

from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from vllm_plugin_lowbit.hf.deferred_logits import Head, allow_deferring, deferring, is_deferred
from vllm_plugin_lowbit.host import release_freed_memory

LOGITS_AT_ONCE = 1 << 24  # With a large vocabulary, still enough tokens for a fast product.


def use_chunked_loss(model: PreTrainedModel) -> None:
    """It wraps `forward`, which PEFT calls without running any hooks."""
    if isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
        allow_deferring(head)
        model.forward = update_wrapper(partial(_forward, model), model.forward)
        model.loss_function = _loss


def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("labels") is None or torch.compiler.is_compiling():
        return type(model).forward(model, *args, **kwargs)
    with deferring(LOGITS_AT_ONCE):
        return type(model).forward(model, *args, **kwargs)


def _loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Tensor:
    if not is_deferred(logits):
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **others
        )
    if logits.device.type == "cpu":  # Memory peaks here, and the forward pass has left many holes.
        release_freed_memory()
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.flatten().to(logits.device)
    is_learned = targets != ignore_index
    rows, per_chunk = logits.hidden.flatten(0, -2)[is_learned], max(LOGITS_AT_ONCE // vocab_size, 1)
    total = _SummedLoss.apply(rows, logits.head, targets[is_learned], per_chunk)
    count = len(rows) if num_items_in_batch is None else num_items_in_batch
    return total / torch.as_tensor(count, device=total.device)


class _SummedLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are there, so that the head runs only once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Head, targets: Tensor, per_chunk: int) -> Tensor:
        chunks = zip(hidden.split(per_chunk), targets.split(per_chunk), strict=True)
        losses, slopes = zip(
            *(_of_chunk(head, *chunk, ctx.needs_input_grad[0]) for chunk in chunks), strict=True
        )
        ctx.save_for_backward(hidden, targets, torch.cat(slopes))
        ctx.head = head
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, slopes = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs the whole graph.
            logits = ctx.head(hidden).float()
            loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
            (slopes,) = torch.autograd.grad(loss, hidden, create_graph=True)
        return (slopes.float() * grad).to(hidden.dtype), None, None, None


def _of_chunk(
    head: Head, hidden: Tensor, targets: Tensor, wants_slopes: bool
) -> tuple[Tensor, Tensor]:
    """The summed loss, and its gradient or else an empty tensor."""
    rows = hidden.detach().requires_grad_(wants_slopes)
    with torch.enable_grad():
        logits = head(rows)
    # In place, unless the head's last operation needs its result for the backward pass.
    values = logits.detach().to(torch.float32, copy=hasattr(logits.grad_fn, "_saved_result"))
    chosen = values.sub_(values.amax(1, keepdim=True)).gather(1, targets[:, None])
    sums = values.exp_().sum(1, keepdim=True)
    loss = (sums.log() - chosen).sum()
    if not wants_slopes:
        return loss, rows[:0]
    errors = values.div_(sums).scatter_add_(1, targets[:, None], torch.full_like(sums, -1))
    return loss, torch.autograd.grad(logits, rows, errors.to(logits.dtype))[0]
