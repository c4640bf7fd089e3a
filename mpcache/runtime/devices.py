"""Which device computes, and in which precision."""

import platform
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.errors import MpcacheError, require_choice
from mpcache.runtime.progress import log
from mpcache.runtime.ranks import Ranks
from mpcache.runtime.torch_state import Substitutes, keep_threads_within_quota

FEWEST_ONEDNN_PRODUCTS = 2**24  # below this, the copies cost more than is gained
FLOAT16_HEADROOM = 2  # for images that give larger values than those tried
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    """The device, processes and memory that a job may use."""

    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)
    workers: int | None = None  # processes that decode images; None chooses by the cores
    max_bytes: int | None = None  # memory limit for cached tokens; None allows what is free

    @classmethod
    def of(cls, config: Any, ranks: Ranks) -> "Hardware":
        """Take the device and the limits from an ExecutionConfig."""
        max_bytes = None if config.max_memory is None else int(min(config.max_memory, 1e9) * 1e9)
        return cls(resolve_device(config.device, ranks.local_rank), ranks, config.workers, max_bytes)

    @property
    def is_accelerated(self) -> bool:
        return self.device.type != "cpu"


def resolve_device(name: str, local_rank: int | None = None) -> torch.device:
    """The device to use. Under a launcher, `local_rank` gives each process its own GPU."""
    keep_threads_within_quota()  # for a job that has only now imported PyTorch
    is_auto = name == "auto"
    if is_auto and torch.cuda.is_available():
        name = "cuda"
    elif is_auto:
        name = "mps" if torch.backends.mps.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise MpcacheError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    if name == "mps" and not torch.backends.mps.is_available():
        raise MpcacheError("The device mps was asked for, but PyTorch finds none. Use --device cpu.")
    if not name.startswith("cuda"):
        return torch.device(name)
    index = int(name.partition(":")[2] or local_rank or 0)
    if index >= torch.cuda.device_count():
        raise MpcacheError(
            f"The device cuda:{index} was asked for, but PyTorch finds {torch.cuda.device_count()} CUDA "
            "devices. Run `mpcache doctor` to see why, or use --device cpu."
        )
    torch.cuda.set_device(index)
    device = torch.device("cuda", index)
    if _has_kernels_for(device):
        return device
    problem = (
        f"This build of PyTorch has no kernels for {torch.cuda.get_device_name(index)} ({device}). "
        "Install one that supports this GPU"
    )
    if not is_auto:
        raise MpcacheError(f"{problem}, or use --device cpu.")
    log.warning("%s. Using the CPU.", problem)
    return torch.device("cpu")


def _has_kernels_for(gpu: torch.device) -> bool:
    """Run a kernel to test the GPU, because PyTorch reports any GPU with a driver as available."""
    try:
        torch.ones(1, device=gpu).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        return False
    return True


def forked_rng(device: torch.device) -> AbstractContextManager[object]:
    """Restores the random generators of the CPU and of this device when the block ends."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from this seed on the CPU, and leave the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def backbone_batch_size(device: torch.device) -> int:
    """Choose the default batch size. A few CPU cores are fastest on batches that fit their caches."""
    if device.type == "cpu":
        return 8 if torch.get_num_threads() <= 4 else 32
    return 128 if device.type == "cuda" else 32


def fastest_precision(device: torch.device) -> str:
    """Choose a 16-bit type if the hardware supports it natively. Emulation is far slower than fp32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= 8:
            return "bf16"
        return "fp16" if major == 7 else "fp32"
    if device.type == "mps":
        return "fp16"
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return "bf16" if has_instructions and torch.backends.mkldnn.is_available() else "fp32"


def resolve_precision(name: str, device: torch.device) -> str:
    require_choice("precision", name, ["auto", *PRECISIONS])
    return fastest_precision(device) if name == "auto" else name


def extraction_precision(name: str, device: torch.device, fits_float16: Callable[[], bool]) -> str:
    """On a GPU, fp16 is as fast as bf16 and eight times as exact, so it is taken unless it would overflow."""
    precision = resolve_precision(name, device)
    if name != "auto" or device.type == "cpu" or precision == "fp32":
        return precision
    if fits_float16():
        return "fp16"
    return "bf16" if precision == "bf16" else "fp32"


@torch.no_grad()
def fits_float16(model: nn.Module, *inputs: Tensor) -> bool:
    """Whether each layer's output on these inputs stays well within the range of float16."""
    peaks = [0.0]

    def note(module: nn.Module, arguments: object, output: object) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            peaks.append(output.abs().max().item())

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        model(*inputs)
    return all(FLOAT16_HEADROOM * peak <= torch.finfo(torch.float16).max for peak in peaks)


def training_precision(name: str, device: torch.device, is_cached: bool) -> str:
    """Choose the precision. fp16 needs loss scaling: not worth it for a head, and not in MPS's AdamW."""
    precision = resolve_precision(name, device)
    return "fp32" if precision == "fp16" and (is_cached or device.type == "mps") else precision


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device. On CUDA, pinned memory lets the copy skip waiting for queued work."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def computing_in(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Matrix products run in `precision`; norms, softmax and residual sums stay in float32."""
    if precision != "fp32":  # CUDA graphs need the cache of casts to be off
        return torch.autocast(device.type, dtype=PRECISIONS[precision], cache_enabled=False)
    if device.type == "cuda":  # cuDNN would otherwise convolve in TF32, with 10 bits of mantissa
        cudnn = torch.backends.cudnn
        return cudnn.flags(enabled=cudnn.enabled, deterministic=cudnn.deterministic, allow_tf32=False)
    if device.type == "cpu" and _beats_mkl() and not torch.is_grad_enabled():
        return Substitutes({F.linear: _linear_by_onednn})
    return nullcontext()


@cache
def _beats_mkl() -> bool:
    """Whether oneDNN runs large linear layers faster. On Intel's own CPUs, MKL is the faster one."""
    cpuinfo = Path("/proc/cpuinfo")
    is_amd = "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd and has_avx512 and torch.backends.mkldnn.is_available()


def _linear_by_onednn(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dtype == torch.float32 and input.numel() * len(weight) >= FEWEST_ONEDNN_PRODUCTS:
        return F.linear(input.contiguous().to_mkldnn(), weight, bias).to_dense()
    return F.linear(input, weight, bias)
