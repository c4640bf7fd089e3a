"""Runs large float32 linear layers with oneDNN. PyTorch's MKL is far slower on AMD with AVX-512."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

FEWEST_PRODUCTS = 2**24  # below this, the copies cost more than is gained


def faster_inference() -> AbstractContextManager[object]:
    """Run the block's large linear layers with oneDNN, on AVX-512 CPUs and only when gradients are off."""
    helps = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _LinearByOneDnn() if helps and not torch.is_grad_enabled() else nullcontext()


class _LinearByOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs and _is_large_float32(*args[:2]):
            return func(args[0].contiguous().to_mkldnn(), *args[1:]).to_dense()
        return func(*args, **(kwargs or {}))


def _is_large_float32(values: Tensor, weight: Tensor) -> bool:
    return values.dtype == torch.float32 and values.numel() * len(weight) >= FEWEST_PRODUCTS
