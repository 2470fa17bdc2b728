"""Exact flash attention for PyTorch, on every GPU.

`attention` has every option. `scaled_dot_product_attention` stands in for PyTorch's, the `flash_attn_*` functions for
flash-attn 2's, and `tilefold.flash_attn_interface` for flash-attn 3's. `tilefold.transformers.register()` adds
`attn_implementation="tilefold"` to transformers.
"""

import os

from . import _native, distributed, flash_attn_interface, transformers
from ._attention import attention
from ._flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from ._native import Schedule, __version__, check, wgpu_adapter
from ._sdpa import scaled_dot_product_attention
from ._states import copy_pages, merge, write_cache

__all__ = [
    "Schedule",
    "__version__",
    "attention",
    "check",
    "copy_pages",
    "distributed",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "merge",
    "scaled_dot_product_attention",
    "transformers",
    "wgpu_adapter",
    "write_cache",
]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_native.after_fork)
