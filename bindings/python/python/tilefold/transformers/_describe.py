"""The mask function that a model calls once for all its layers.

transformers hands over a mask as a function of indices, which may be anything. So a rule is guessed, and then compared
with the function. A mask that follows none is written out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ._mask import USE_ANOTHER, Mask, boundaries_of, require

# How many of a mask's entries are compared at a time.
_ENTRIES = 1 << 26
_UNFORESEEN = (
    "The attention mask is not the one that was compiled. Pass an `attention_mask`, or do not compile this call"
)
_GAPS = "Padding lies between tokens, under a window or chunks. Do not compile this call"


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
    mask = Mask((batch_size, 1, q_length, kv_length), causal)
    end = q_offset + q_length - kv_offset
    if not is_full and (isinstance(end, Tensor) or end != kv_length):
        mask.end = end

    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        mask.valid = padding[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
    if causal and mask.end is not None:
        filled = (torch.arange(kv_length, device=device) < end).expand(batch_size, -1)
        mask.valid = filled if mask.valid is None else filled & mask.valid
    elif mask.valid is not None and not is_tracing(mask.valid) and mask.valid.all():
        mask.valid = None
    if is_full and mask.valid is None and hints.get("allow_is_bidirectional_skip"):
        return None

    if not is_plain:
        pattern = _Pattern(mask_function, q_offset, kv_offset, use_vmap, device)
        mask = _guess(mask, pattern, local_size, hints)
    if mask.valid is not None and mask.is_packable:
        _pad(mask, mask.valid, is_solid=padding is None)
    return mask


def _guess(plain: Mask, pattern: "_Pattern", size: int | None, hints: dict[str, Any]) -> Mask:
    """The cheapest form of a mask. In a graph no branch can depend on its values, so the likeliest form is asserted."""
    _, _, queries, keys = plain.shape
    config, in_graph = hints.get("config"), is_tracing(torch.empty(0, device=pattern.device))
    if in_graph and (pattern.use_vmap or getattr(pattern.function, "__name__", "") == "or_mask"):
        return _written_out(plain, pattern)
    # Only overlays and packed documents forbid the skip outside decoding.
    may_be_packed = not hints.get("allow_is_causal_skip") and queries > 1
    is_chunked = plain.causal and size is not None and size == getattr(config, "attention_chunk_size", None)
    if is_chunked and not may_be_packed:
        # A cache that has dropped its first keys starts within a chunk.
        chunked = replace(plain, chunk=size)
        return chunked if pattern.kv_offset == 0 and pattern.follows(chunked, None) else _written_out(plain, pattern)

    reach = None if size is None else size - 1 if plain.causal else size
    band = plain if reach is None or reach >= keys - 1 else replace(plain, window=(reach, reach))
    has_documents = plain.end is None and queries == keys > 1 and not pattern.use_vmap
    starts = pattern.starts(plain) if has_documents else None
    if pattern.follows(band, starts):
        # A window to both sides is measured from the last key.
        band.is_packable = band.causal or band.end is None or band.window[0] is None
        band.boundaries = None if starts is None else boundaries_of(starts)
        return band
    # Some models put their window among the overlays.
    size = getattr(config, "sliding_window", None) if size is None and plain.causal else None
    if size and pattern.follows(sliding := replace(plain, window=(size - 1, size - 1)), None):
        return sliding
    whole = _written_out(plain, pattern)
    if plain.causal and whole.entries is not None:
        prefixed = replace(band, prefix=_prefix(plain, whole.entries))
        if pattern.follows(prefixed, None):
            return prefixed
    return whole


def _written_out(plain: Mask, pattern: "_Pattern") -> Mask:
    entries = pattern.entries(plain, 0, plain.shape[2])
    if plain.valid is not None:
        entries = entries & plain.valid[:, None, None]
    return replace(plain, entries=entries, is_packable=False)


def _prefix(plain: Mask, entries: Tensor) -> Tensor:
    """How many keys each row's first real query sees."""
    rows = torch.arange(plain.shape[0], device=entries.device)
    first = 0 if plain.valid is None else _active(plain, plain.valid).int().argmax(1)
    return entries[rows, 0, first].sum(1, dtype=torch.int32)


def _active(mask: Mask, valid: Tensor) -> Tensor:
    _, _, queries, keys = mask.shape
    return valid[:, torch.arange(queries, device=valid.device) + ((keys if mask.end is None else mask.end) - queries)]


def _holds(condition: Tensor, otherwise: str) -> bool:
    """A graph is recorded as if it did, and fails where it does not."""
    if is_tracing(condition):
        require(condition, otherwise)
        return True
    return bool(condition)


def _pad(mask: Mask, valid: Tensor, is_solid: bool) -> None:
    """Notes how padding can be left out. `is_solid` promises that the valid keys are all those up to the last query."""
    keys = mask.shape[3]
    slots, count = torch.arange(keys, device=valid.device), valid.sum(1)
    has_window = mask.window[0] is not None
    first = valid.int().argmax(1)
    if (has_window or mask.chunk is not None or mask.prefix is not None) and not is_solid:
        # Closing a gap would bring keys into a window or a chunk that is meant to leave them out.
        no_gaps = (valid == ((slots >= first[:, None]) & (slots < (first + count)[:, None]))).all()
        if not _holds(no_gaps, _GAPS):
            mask.is_packable = False
            return
    if mask.causal or has_window:
        mask.active = _active(mask, valid)
        first = (keys if mask.end is None else mask.end) - count
    stop = first + count
    if is_solid or not is_tracing(valid) and valid.equal((slots >= first[:, None]) & (slots < stop[:, None])):
        mask.span = (first.int(), stop.int())


@dataclass
class _Pattern:
    """A mask function, and where it is asked."""

    function: Callable[..., Any]
    q_offset: int | Tensor
    kv_offset: int
    use_vmap: bool
    device: torch.device | str

    def starts(self, mask: Mask) -> Tensor:
        """[B, queries - 1]: the queries after the first that do not see the key before them."""
        batch, _, queries, _ = mask.shape
        rows = torch.arange(batch, device=self.device)[:, None]
        tokens = torch.arange(1, queries, device=self.device)[None] + self.q_offset
        seen: Tensor = self.function(rows, rows.new_zeros(()), tokens, tokens - 1)
        return ~seen.expand(batch, -1)

    def entries(self, mask: Mask, first: int, count: int) -> Tensor:
        entries = masking_utils.sdpa_mask(
            batch_size=mask.shape[0],
            q_length=count,
            kv_length=mask.shape[3],
            q_offset=self.q_offset + first,  # type: ignore[arg-type]
            kv_offset=self.kv_offset,
            mask_function=self.function,
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            device=self.device,
        )
        assert entries is not None
        return entries

    def follows(self, guess: Mask, starts: Tensor | None) -> bool:
        """Whether a rule, within documents, gives the function's entries wherever there is no padding."""
        batch, _, queries, keys = guess.shape
        documents = None if starts is None else torch.nn.functional.pad(starts, (1, 0)).cumsum(1)
        # A compiler fuses the comparison, and never stores the entries.
        if torch.compiler.is_compiling():
            return _holds(self._agrees(guess, 0, queries, documents), _UNFORESEEN)
        step = max(1, _ENTRIES // (batch * keys))
        parts = [self._agrees(guess, first, min(step, queries - first), documents) for first in range(0, queries, step)]
        return _holds(torch.stack(parts).all(), _UNFORESEEN)

    def _agrees(self, guess: Mask, first: int, count: int, documents: Tensor | None) -> Tensor:
        differs = self.entries(guess, first, count) != guess.rule(first, count, documents, self.device)
        if guess.valid is not None:
            differs = differs & guess.valid[:, None, None]
            if guess.causal:
                differs = differs & _active(guess, guess.valid)[:, None, first : first + count, None]
        return ~differs.any()
