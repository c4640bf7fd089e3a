"""What a file is made for: ONNX Runtime on a CPU, its CUDA provider, or any runtime."""

from mpcache.errors import MpcacheError, require_choice
from mpcache.export.runtime import runs_on_cuda

FOR_CPU = "cpu"
FOR_CUDA = "cuda"
PORTABLE = "portable"
TARGETS = (FOR_CPU, FOR_CUDA, PORTABLE)


def resolve_target(name: str | None, device: str, *, implies_cuda: bool = False, int8: bool = False) -> str:
    """Without a name, the target follows the other options, and then the device."""
    if name is None and int8:
        return FOR_CPU
    if name is None:
        return FOR_CUDA if implies_cuda or runs_on_cuda(device) else FOR_CPU
    require_choice("target", name, TARGETS)
    if int8 and name != FOR_CPU:
        raise MpcacheError(f"--int8 is made for ONNX Runtime on a CPU. For the target {name}, use --fp16.")
    return name
