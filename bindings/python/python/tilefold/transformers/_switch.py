"""Turning context parallelism on for a model, and keeping it from ever running on its own shard alone.

Hooks check each forward pass. They hand the attention function the group as a keyword, so no `forward` is replaced, and
gradient checkpointing keeps what it needs.
"""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..distributed._attention import Scheme, numbers
from ..distributed._peers import Group, Peers
from ..distributed._sharding import divide, everyone, spell_out

if TYPE_CHECKING:
    from transformers import PreTrainedModel

NAME = "tilefold_context_parallel"
_USE_SHARD_BATCH = "Pass the model what `tilefold.distributed.shard_batch` returns, for the same scheme and group"
# These take their frequencies from the largest position that a rank has.
_GROWING_ROPES = ("dynamic", "longrope")


@dataclass
class Split:
    """How one forward pass is divided."""

    scheme: Scheme
    group: Group
    heads_k_stride: int
    # The documents on all ranks, if the batch is packed.
    cu_seqlens: list[int] | None = None
    # How often attention has run across the ranks.
    layers: int = 0


def enable_context_parallel(
    model: "PreTrainedModel", group: Group = None, *, scheme: Scheme = "zigzag", heads_k_stride: int = 1
) -> None:
    """Has a causal language model attend across the ranks of `group`, whatever attention it was loaded with.

    From then on, every rank has to call the model with its part of the batch from `tilefold.distributed.shard_batch`.
    The ranks' losses and gradients add up to those of one device.

    Raises:
        ValueError: The model mixes tokens by other means than causal attention, or cannot change its attention. A
            forward pass raises it too, if the batch is not divided as it should be or the attention was changed again.
    """
    # Importing transformers takes seconds, and it may not be installed.
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    from ._across import attention_forward, describe_mask

    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"`model`: found {type(model).__name__}, expected a transformers model, before any wrapper")
    divide(scheme, Peers(group).world, 0, None)
    if why := _obstacle(model):
        raise ValueError(f"{type(model).__name__} cannot be divided among ranks, since {why}")
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, describe_mask)
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:
        raise ValueError(f"{type(model).__name__} cannot be divided among ranks, since it cannot change its attention")
    _Guard(model, Split(scheme, group, heads_k_stride))


def _obstacle(model: "PreTrainedModel") -> str | None:
    """Why a model's shards would not add up to the whole, as far as that shows before it runs."""
    config, modules = model.config, list(model.modules())
    if any(isinstance(getattr(module, "_tilefold_guard", None), _Guard) for module in modules):
        return "it already is"
    parts = [module.config for module in modules if hasattr(module, "set_attn_implementation")]
    if config.is_encoder_decoder or any(part is not config for part in (*parts, config.get_text_config())):
        return "it is more than a text decoder"
    if "position_ids" not in inspect.signature(model.base_model.forward).parameters:
        return "it takes no `position_ids`"
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in modules):
        return "its positions do not count from 0"
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of the types {sorted(others)}"
    if getattr(model, "_is_stateful", False) or any(
        isinstance(module, torch.nn.Conv1d | torch.nn.RNNBase) for module in modules
    ):
        return "it carries a state or a convolution along the tokens"
    if any(kind in str(getattr(module, "rope_type", "")) for module in modules for kind in _GROWING_ROPES):
        return "its rotary frequencies depend on the length"
    return None


class _Guard:
    """The hooks on one model."""

    def __init__(self, model: "PreTrainedModel", split: Split) -> None:
        self.split, self.loss, self.has_shifted = split, model.loss_function, False
        decoder = model.base_model
        decoder.register_forward_pre_hook(self.before_decoder, with_kwargs=True)
        decoder.register_forward_hook(self.after_decoder, with_kwargs=True)
        model.register_forward_hook(self.after_model, with_kwargs=True)
        model.loss_function = self.shifted_loss
        object.__setattr__(decoder, "_tilefold_guard", self)

    def __deepcopy__(self, memo: object) -> "_Guard":
        """A copy of the model is divided over the same group."""
        return self

    def before_decoder(self, decoder: Any, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        check = torch.compiler.disable(self._check) if torch.compiler.is_compiling() else self._check
        return (), check(decoder, _by_name(decoder, positional, keywords))

    def _check(self, decoder: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Every rank hears of every other's inputs, so that all of them refuse together."""
        scheme, peers = self.split.scheme, Peers(self.split.group)
        positions, documents = given.get("position_ids"), given.pop("cu_seq_lens_q", None)
        boundaries = None if documents is None else numbers("cu_seq_lens_q", documents)
        fault = _fault(decoder, given)
        ranks = everyone(peers, (fault, boundaries, positions.shape[1] if positions is not None and not fault else 0))
        _refuse([fault or (None if its == boundaries else "its `cu_seq_lens_q` differs") for fault, its, _ in ranks])
        assert positions is not None
        sharding = divide(scheme, peers.world, sum(tokens for *_, tokens in ranks), boundaries)
        expected = spell_out(sharding.positions(peers.rank), positions.device)
        is_placed = positions.shape[1] == len(expected) and bool((positions == expected).all())
        _refuse(everyone(peers, None if is_placed else f"its `position_ids` are not its own. {_USE_SHARD_BATCH}"))
        # Without a mask, transformers would take each jump in the positions for the start of a document.
        rows = torch.ones(_tokens(given).shape[:2], dtype=torch.bool, device=positions.device)
        split = Split(scheme, self.split.group, self.split.heads_k_stride, boundaries)
        return given | {"attention_mask": rows, NAME: split}

    def after_decoder(self, decoder: Any, positional: object, keywords: dict[str, Any], output: object) -> None:
        found, expected = keywords[NAME].layers, decoder.config.num_hidden_layers
        if found < expected:
            raise ValueError(f"Only {found} of this model's {expected} layers attended across the ranks")

    def shifted_loss(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("shift_labels") is None:
            raise ValueError(f"The loss got no `shift_labels`, and a shard's own cannot be shifted. {_USE_SHARD_BATCH}")
        self.has_shifted = True
        return self.loss(*arguments, **keywords)

    def after_model(self, model: Any, positional: tuple[Any, ...], keywords: dict[str, Any], output: object) -> None:
        has_shifted, self.has_shifted = self.has_shifted, False
        if _by_name(model, positional, keywords).get("labels") is not None and not has_shifted:
            raise ValueError("This model's loss ignores `shift_labels`. Leave out `labels`, and use the logits")


def _by_name(module: Any, positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(module.forward).parameters if positional else ()
    return dict(zip(names, positional, strict=False)) | keywords


def _tokens(given: dict[str, Any]) -> Any:
    return given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]


def _fault(decoder: Any, given: dict[str, Any]) -> str | None:
    """What is wrong with one rank's forward pass, as far as it can tell alone."""
    tokens, positions, mask = _tokens(given), given.get("position_ids"), given.get("attention_mask")
    if (name := decoder.config._attn_implementation) != NAME:
        return f'its attention was changed to "{name}", which would see only that rank\'s tokens'
    if tokens is None or positions is None or positions.ndim != 2 or positions.shape[1] != tokens.shape[1]:
        return f"it lacks tokens, or `position_ids` for them. {_USE_SHARD_BATCH}"
    if tokens.shape[1] == 0:
        return "it has no tokens: the sequence is too short for this many ranks"
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.all()):
        return f"it has an `attention_mask` that hides something. {_USE_SHARD_BATCH}"
    if (cache := given.get("past_key_values")) is not None and cache.get_seq_length() > 0:
        return "it has a KV cache with tokens in it"
    return None


def _refuse(faults: list[str | None]) -> None:
    for rank, fault in enumerate(faults):
        if fault:
            raise ValueError(f"The model cannot run across ranks. On rank {rank}, {fault}")
