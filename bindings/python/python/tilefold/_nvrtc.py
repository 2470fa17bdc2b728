"""Hands the NVRTC that came with PyTorch to the library. The extension imports this when it first meets a CUDA tensor.

A PyTorch that brings none, such as one built from source, leaves the library to search the library path.
"""

import ctypes
import sys
from pathlib import Path

import torch

from . import _native


def find(major: str) -> Path | None:
    """The library for a major version of CUDA, as pip and conda install it on Linux and Windows."""
    folders = [Path(entry, "nvidia", name, "lib") for entry in sys.path for name in (f"cu{major}", "cuda_nvrtc")]
    folders += [Path(torch.__file__).parent / "lib", Path(sys.prefix, "lib"), Path(sys.prefix, "Library", "bin")]
    files = (folder / name for folder in folders for name in (f"libnvrtc.so.{major}", f"nvrtc64_{major}0_0.dll"))
    return next((file for file in files if file.exists()), None)


def load(file: Path) -> None:
    # NVRTC opens its builtins by name, which finds those beside it only if they are loaded already.
    for builtins in (*file.parent.glob("libnvrtc-builtins.so.*"), *file.parent.glob("nvrtc-builtins64_*.dll")):
        ctypes.CDLL(str(builtins))
    _native.load_nvrtc(file)


if torch.version.cuda and (shipped := find(torch.version.cuda.partition(".")[0])):
    load(shipped)
