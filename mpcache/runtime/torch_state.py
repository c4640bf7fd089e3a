"""PyTorch's global settings: the defaults while mpcache works, and the caller's again afterwards."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mpcache.runtime.host import attributes_set, shared_between_threads, usable_cores

# Parents come first: a switch that is "none" reports its parent's value.
PRECISION_SWITCHES = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]


class Substitutes(TorchFunctionMode):
    """Within this block, these functions of PyTorch are replaced. A substitute may call the original."""

    def __init__(self, functions: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._functions = functions

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self._functions.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def torch_defaults() -> Iterator[None]:
    with _process_defaults(), ExitStack() as stack:
        # The remaining settings are per thread.
        stack.callback(_use_threads, torch.get_num_threads())
        keep_threads_within_quota()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        # Asking for the current GPU would start CUDA. Until CUDA starts, the current GPU is 0.
        stack.callback(_select_gpu, torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
        yield


@shared_between_threads
def random_state_kept() -> AbstractContextManager[None]:
    return torch.random.fork_rng(devices=[])


def keep_threads_within_quota() -> None:
    """PyTorch counts the machine's cores, and its threads would wait for each other under a CPU quota."""
    if "OMP_NUM_THREADS" not in os.environ:
        _use_threads(min(torch.get_num_threads(), usable_cores()))


def _use_threads(count: int) -> None:
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


@shared_between_threads
@contextmanager
def _process_defaults() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.are_deterministic_algorithms_enabled():
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            stack.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
            torch.use_deterministic_algorithms(False)
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(attributes_set(torch.backends.cudnn, benchmark=False))
        stack.enter_context(_default_float32_precision())
        yield


@contextmanager
def _default_float32_precision() -> Iterator[None]:
    """Reset the TF32 switches for the block. PyTorch raises errors while its old and new ones disagree.

    The new ones are set through `torch._C`, because some of their public setters change another switch.
    """
    saved = {}
    for switch in PRECISION_SWITCHES:
        saved[switch] = torch._C._get_fp32_precision_getter(*switch)
        torch._C._set_fp32_precision_setter(*switch, "none")
    matmul = torch.get_float32_matmul_precision()
    try:
        cudnn_tf32 = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with the switches that were just cleared, so it is on
        cudnn_tf32 = True
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = cudnn_tf32
        for switch, value in saved.items():
            torch._C._set_fp32_precision_setter(*switch, value)


def _select_gpu(index: int) -> None:
    if torch.cuda.is_initialized() and torch.cuda.current_device() != index:
        torch.cuda.set_device(index)
