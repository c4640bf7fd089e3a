"""Runs large float32 linear layers with oneDNN. PyTorch's MKL is far slower on AMD with AVX-512."""

import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

FEWEST_PRODUCTS = 2**24  # below this, the copies cost more than is gained


def faster_inference() -> AbstractContextManager[object]:
    """Run the block's large linear layers with oneDNN, where that helps and only when gradients are off."""
    return _LinearByOneDnn() if _beats_mkl() and not torch.is_grad_enabled() else nullcontext()


@cache
def _beats_mkl() -> bool:
    """On Intel's own CPUs, MKL is the faster one."""
    cpuinfo = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())
    return (
        is_amd
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


class _LinearByOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs and _is_large_float32(*args[:2]):
            return func(args[0].contiguous().to_mkldnn(), *args[1:]).to_dense()
        return func(*args, **(kwargs or {}))


def _is_large_float32(values: Tensor, weight: Tensor) -> bool:
    return values.dtype == torch.float32 and values.numel() * len(weight) >= FEWEST_PRODUCTS
