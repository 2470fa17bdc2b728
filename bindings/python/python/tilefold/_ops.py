"""The operators, with their results' shapes and their gradients."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ._operation import Operation

# `attention` and `flash_attn_with_kvcache` pass their tensors in this order.
_FORWARD = (
    *("q", "k", "v", "sinks", "alibi_slopes", "seed", "cu_seqlens_q", "cu_seqlens_k", "k_cache", "v_cache"),
    *("cache_seqlens", "block_table", "cache_batch_idx", "cache_leftpad", "rotary_cos", "rotary_sin"),
    *("bias", "mask", "block_mask", "tree_mask", "prefix_lens", "k_scale", "v_scale"),
)
_GRADIENTS = 5


def _differentiated(given: dict[str, Any]) -> list[str]:
    """The inputs whose gradients the backward operator returns, in order. Its other results are empty."""
    return ["q", "k", "v"] + ["sinks"] * (given["sinks"] is not None) + ["bias"] * bool(given["bias_gradient"])


def _forward_results(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    q, values = given["q"], given["v"] if given["v_cache"] is None else given["v_cache"]
    if values is None and given["latent"] is None:
        raise ValueError("`v`: found nothing, expected a tensor, or with a cache `v_cache` or `latent`")
    *batch, queries, heads, _ = q.shape
    dtype = torch.float32 if given["f32_output"] else q.dtype
    out = q.new_empty((*batch, queries, heads, given["latent"] or values.shape[-1]), dtype=dtype)
    return out, q.new_empty((*batch, heads, queries), dtype=torch.float32)


def _backward_results(given: dict[str, Any]) -> tuple[Tensor, ...]:
    gradients = [given[name].new_empty(given[name].shape) for name in _differentiated(given)]
    return (*gradients, *[given["q"].new_empty(0) for _ in range(len(gradients), _GRADIENTS)])


def _merge_results(given: dict[str, Any]) -> tuple[Tensor, ...]:
    return tuple(given[name].new_empty(given[name].shape) for name in ("out_a", "lse_a"))


ATTEND = Operation("attention", "forward", _FORWARD, 2, _forward_results)
APPEND = Operation("append_and_attend", "forward", _FORWARD, 2, _forward_results, writes_cache=True)
BACKWARD = Operation("backward", "backward", (*_FORWARD, "out", "lse", "dout", "dlse"), _GRADIENTS, _backward_results)
MERGE = Operation("merge", "merge", ("out_a", "lse_a", "out_b", "lse_b"), 2, _merge_results)
_WRITTEN = ("k", "v", "k_cache", "v_cache", "slot_mapping", "k_scale", "v_scale")
WRITE_CACHE = Operation("write_cache", "write_cache", _WRITTEN, 0, lambda _: None, writes_cache=True)
COPY_PAGES = Operation(
    "copy_pages", "copy_pages", ("k_cache", "v_cache", "page_copies"), 0, lambda _: None, writes_cache=True
)


def save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[: len(_FORWARD)], *output)
    ctx.options = dict(zip(ATTEND.arguments[len(_FORWARD) :], inputs[len(_FORWARD) :], strict=True))


def differentiate_attention(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[_FORWARD.index("alibi_slopes")]:
        raise ValueError("`alibi_slopes` has no gradient; detach it")
    q, *inputs, out, lse = ctx.saved_tensors
    dout = torch.zeros_like(out, dtype=q.dtype) if dout is None else dout.to(q.dtype)
    # Gradients have their inputs' dtype, and the forward pass's tuning does not suit another kernel.
    options = ctx.options | {"f32_output": False, "num_splits": 0, "tile": None}
    options["deterministic"] = options["deterministic"] or torch.are_deterministic_algorithms_enabled()
    options["bias_gradient"] = ctx.needs_input_grad[_FORWARD.index("bias")]
    results = BACKWARD((q, *inputs, out, lse, dout, dlse), tuple(options.values()))
    gradients = dict(zip(_differentiated(options | {"sinks": inputs[2]}), results, strict=False))
    needs = zip(ATTEND.arguments, ctx.needs_input_grad, strict=False)
    return tuple(gradients.get(name) if needed else None for name, needed in needs)


def _save_merge(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _differentiate_merge(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor, ...]:
    out_a, lse_a, out_b, lse_b, out, lse = ctx.saved_tensors
    gradients: list[Tensor] = []
    for part, part_lse in ((out_a, lse_a), (out_b, lse_b)):
        share = torch.where(part_lse == -torch.inf, 0.0, (part_lse - lse).exp())
        pull = (dout.float() * (part.float() - out.float())).sum(-1).mT
        gradients += [(dout * share.mT.unsqueeze(-1)).to(part.dtype), share * (pull + dlse)]
    return tuple(gradients)


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise ValueError("tilefold has no second derivative")


torch.library.register_autograd(ATTEND.op, differentiate_attention, setup_context=save_attention)
torch.library.register_autograd(MERGE.op, _differentiate_merge, setup_context=_save_merge)
torch.library.register_autograd(BACKWARD.op, _refuse_second_derivative)
