"""What a model's mask comes to in tilefold's terms: a band, padding and documents.

transformers hands over a mask as a function of indices, which may be anything. So the band and the documents are
guessed, and the guess is then compared with the function, once for all layers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from .._attention import Window

USE_ANOTHER = 'Load this model with `attn_implementation="sdpa"` or "eager"'
_NO_TENSOR = f"This model does arithmetic on its attention mask, which tilefold cannot honour. {USE_ANOTHER}"

# How many of a mask's entries are compared at a time.
_ENTRIES = 1 << 26


@dataclass
class Mask:
    """Travels through a model in place of a 4-D mask. It is no tensor, so a layer that tries to add it fails."""

    shape: tuple[int, int, int, int]
    causal: bool
    window: Window
    # [B, keys]: the keys that are neither padding nor unfilled slots of a cache. None if all are.
    valid: Tensor | None = None
    # [B, queries]: the queries that stand at such a key. None if all do, or if their places do not matter.
    active: Tensor | None = None
    # [B] and [B]: where each row's valid keys start and stop, if that is all there is to say about them.
    span: tuple[Tensor, Tensor] | None = None
    # Where the documents start among all B × queries tokens, and the last one's end.
    boundaries: Tensor | None = None
    # What the first layer has worked out for the others.
    memo: dict[tuple[int, ...], Any] = field(default_factory=dict)
    ndim = 4

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(_NO_TENSOR)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"{_NO_TENSOR} (it asked for `{name}`)")

    def __getitem__(self, index: object) -> NoReturn:
        raise ValueError(_NO_TENSOR)


def require(condition: Tensor, message: str) -> None:
    """Raises at once, or from the device where a graph is being recorded."""
    if is_tracing(condition):
        # Inductor pastes the message into source code.
        torch._assert_async(condition, message.replace('"', "").replace("'", ""))
    elif not condition:
        raise ValueError(message)


def boundaries_of(starts: Tensor) -> Tensor | None:
    """From which tokens of each row, its first aside, start a document. None if none does."""
    if not is_tracing(starts) and not starts.any():
        return None
    if not torch.compiler.is_compiling() and is_tracing(starts):
        require(~starts.any(), "To capture packed documents in a graph, pass `cu_seq_lens_q` and `cu_seq_lens_k`")
        return None
    marks = torch.cat([torch.nn.functional.pad(starts, (1, 0), value=True).flatten(), starts.new_ones(1)])
    return marks.nonzero()[:, 0].int()


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Mask | None:
    """The mask interface of transformers."""
    if isinstance(attention_mask, Mask):
        # `generate` has made it ahead of a compiled step.
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        shape = list(attention_mask.shape)
        raise ValueError(f"`attention_mask`: found shape {shape}, expected [batch, keys]. {USE_ANOTHER}")
    is_full = mask_function is masking_utils.bidirectional_mask_function
    is_plain = is_full or mask_function is masking_utils.causal_mask_function
    causal = not is_full if is_plain else "allow_is_bidirectional_skip" not in hints
    reach = None if local_size is None or is_plain else local_size - 1 if causal else local_size
    # Where the last query stands among the keys, plus one.
    end = q_offset + q_length - kv_offset
    is_aligned = not isinstance(end, Tensor) and end == kv_length
    if reach is not None and not causal and not is_aligned:
        raise ValueError(f"tilefold takes a two-sided window only where queries and keys end together. {USE_ANOTHER}")
    window = (None, None) if reach is None or reach >= kv_length - 1 else (reach, reach)
    mask = Mask((batch_size, 1, q_length, kv_length), causal, window)

    if not is_plain:
        pattern = _Pattern(mask, mask_function, q_offset, kv_offset, use_vmap, device)
        starts = pattern.starts() if is_aligned and q_length == kv_length > 1 and not use_vmap else None
        pattern.compare(starts)
        mask.boundaries = None if starts is None else boundaries_of(starts)

    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    valid = None if padding is None else padding[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
    if causal and not is_aligned:
        filled = (torch.arange(kv_length, device=device) < end).expand(batch_size, -1)
        _pad(mask, filled if valid is None else filled & valid, end, is_solid=valid is None)
    elif valid is not None and (is_tracing(valid) or not valid.all()):
        _pad(mask, valid, end, is_solid=False)
    elif is_full and hints.get("allow_is_bidirectional_skip"):
        return None
    return mask


def _pad(mask: Mask, valid: Tensor, end: int | Tensor, is_solid: bool) -> None:
    """Notes which keys exist. `is_solid` promises that they are all those before `end`."""
    _, _, queries, keys = mask.shape
    slots, count = torch.arange(keys, device=valid.device), valid.sum(1)
    has_window = mask.window[0] is not None
    mask.valid = valid
    first = valid.int().argmax(1)
    if has_window and not is_solid:
        # Closing a gap would bring keys into a window that is meant to leave them out.
        no_gaps = (valid == ((slots >= first[:, None]) & (slots < (first + count)[:, None]))).all()
        require(no_gaps, f"tilefold cannot slide a window over padding that lies between tokens. {USE_ANOTHER}")
    if mask.causal or has_window:
        mask.active = valid[:, torch.arange(queries, device=valid.device) + (end - queries)]
        first = end - count
    stop = first + count
    if is_solid or not is_tracing(valid) and valid.equal((slots >= first[:, None]) & (slots < stop[:, None])):
        mask.span = (first.int(), stop.int())


@dataclass
class _Pattern:
    """A mask function, and the band that it is taken for."""

    mask: Mask
    function: Callable[..., Any]
    q_offset: int | Tensor
    kv_offset: int
    use_vmap: bool
    device: torch.device | str

    def starts(self) -> Tensor:
        """[B, queries - 1]: the queries after the first that do not see the key before them."""
        batch, _, queries, _ = self.mask.shape
        rows = torch.arange(batch, device=self.device)[:, None]
        tokens = torch.arange(1, queries, device=self.device)[None] + self.q_offset
        seen: Tensor = self.function(rows, rows.new_zeros(()), tokens, tokens - 1)
        return ~seen.expand(batch, -1)

    def compare(self, starts: Tensor | None) -> None:
        batch, _, queries, keys = self.mask.shape
        documents = None if starts is None else torch.nn.functional.pad(starts, (1, 0)).cumsum(1)
        # A compiler fuses the comparison, and never stores the entries.
        if torch.compiler.is_compiling():
            agrees = self._agrees(0, queries, documents)
        else:
            step = max(1, _ENTRIES // (batch * keys))
            parts = [self._agrees(first, min(step, queries - first), documents) for first in range(0, queries, step)]
            agrees = torch.stack(parts).all()
        require(
            agrees,
            "This model's attention mask is more than causality, a sliding window, padding and packed documents, so "
            f"tilefold cannot honour it. {USE_ANOTHER}",
        )

    def _agrees(self, first: int, count: int, documents: Tensor | None) -> Tensor:
        (batch, _, _, keys), (reach, _) = self.mask.shape, self.mask.window
        wanted = masking_utils.sdpa_mask(
            batch_size=batch,
            q_length=count,
            kv_length=keys,
            q_offset=self.q_offset + first,  # type: ignore[arg-type]
            kv_offset=self.kv_offset,
            mask_function=self.function,
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            device=self.device,
        )
        assert wanted is not None
        positions = torch.arange(count, device=self.device)[:, None] + (self.q_offset + first - self.kv_offset)
        slots = torch.arange(keys, device=self.device)
        seen = slots <= positions if self.mask.causal else slots >= 0
        if reach is not None:
            seen = seen & (slots >= positions - reach) & (slots <= positions + reach)
        if documents is not None:
            seen = seen & (documents[:, None, first : first + count, None] == documents[:, None, None, :])
        return (wanted == seen).all()
