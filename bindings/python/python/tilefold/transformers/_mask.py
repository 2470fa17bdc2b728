"""A model's mask in tilefold's terms: a rule on positions, padding and documents, or else its entries."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from .._attention import Window

USE_ANOTHER = 'Load this model with `attn_implementation="sdpa"` or "eager"'
_NO_TENSOR = f"This model does arithmetic on its attention mask, which tilefold cannot honour. {USE_ANOTHER}"


@dataclass
class Mask:
    """Travels through a model in place of a 4-D mask. It is no tensor, so a layer that tries to add it fails."""

    shape: tuple[int, int, int, int]
    causal: bool
    window: Window = (None, None)
    chunk: int | None = None
    # [B]: how many of each row's first valid keys are seen also by the queries before them.
    prefix: Tensor | None = None
    # [B, 1, queries, keys]: the whole mask, padding included, where it follows no rule.
    entries: Tensor | None = None
    # Where the last query stands among the keys, plus one. None if that is at the last key, or does not matter.
    end: int | Tensor | None = None
    # Whether padding may be taken out, which moves the tokens that follow it.
    is_packable: bool = True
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

    def rule(self, first: int, count: int, documents: Tensor | None, device: torch.device | str) -> Tensor:
        """The entries of some queries by the rule alone. `documents`, [B, keys], numbers each token's document."""
        _, _, queries, keys = self.shape
        start = first + (keys if self.end is None else self.end) - queries
        positions, slots = torch.arange(count, device=device)[:, None] + start, torch.arange(keys, device=device)
        seen = slots <= positions if self.causal else slots >= 0
        left, right = self.window
        if right is not None and right >= 0:
            seen = seen & (slots <= positions + right)
        if self.prefix is not None or self.chunk is not None:
            pad = 0 if self.valid is None else self.valid.int().argmax(1).to(device)[:, None, None, None]
            if self.prefix is not None:
                seen = seen | (slots - pad < self.prefix.to(device)[:, None, None, None])
            if self.chunk is not None:
                seen = seen & ((slots - pad) // self.chunk == (positions - pad) // self.chunk)
        if left is not None and left >= 0:
            seen = seen & (slots >= positions - left)
        if documents is not None:
            seen = seen & same_document(documents, first, count)
        return seen


def same_document(documents: Tensor, first: int, count: int) -> Tensor:
    return documents[:, None, first : first + count, None] == documents[:, None, None, :]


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
