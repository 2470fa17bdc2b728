"""The operations beside attention: merging results, and writing to caches."""

import torch
from torch import Tensor

from ._inputs import Scale, scales
from ._ops import COPY_PAGES, MERGE, WRITE_CACHE


def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of attention over two disjoint sets of keys, from those over each. `out` has `out_a`'s dtype.

    It has gradients. Give any sinks to only one of the two attention calls.
    """
    out, lse = MERGE((out_a, lse_a, out_b, lse_b))
    return out, lse


def write_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slot_mapping: Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Writes packed `k` and `v`, [T, Hkv, D], into caches of [pages, page size, Hkv, D].

    Token t goes to slot `slot_mapping[t]`, which is its page times the page size plus its row. -1 skips a token.
    An 8-bit cache stores it divided by its scale, a number or [Hkv]. A latent cache has no `v` and no `v_cache`.
    """
    with torch.no_grad():
        WRITE_CACHE((k, v, k_cache, v_cache, slot_mapping, *scales(k_scale, v_scale, k_cache)))


def copy_pages(k_cache: Tensor, v_cache: Tensor | None, page_copies: Tensor) -> None:
    """Copies pages within both caches. Each row of `page_copies`, [N, 2], is a page to read and a page to overwrite.

    All are read before any is written. A latent cache has no `v_cache`.
    """
    with torch.no_grad():
        COPY_PAGES((k_cache, v_cache, page_copies))
