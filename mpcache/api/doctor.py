"""What this machine can do, found by trying it."""

import ctypes.util
import platform
from importlib import metadata

import torch

from mpcache.runtime.devices import fastest_precision
from mpcache.runtime.isolation import isolated
from mpcache.runtime.version import __version__
from mpcache.specs import Json

PACKAGES = ("torch", "torchvision", "timm", "zarr", "h5py", "onnx", "onnxruntime", "onnxruntime-gpu")
TENSORRT_VERSION = 10  # the major version that ONNX Runtime's provider is built for
REINSTALL_RUNTIME = "pip uninstall -y onnxruntime onnxruntime-gpu, then pip install onnxruntime-gpu."


@isolated
def doctor() -> Json:
    """Report versions, devices, the ONNX providers that really start, and each problem with its remedy."""
    installed = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    problems: dict[str, str] = {}  # each with its remedy
    try:
        import timm  # noqa: F401
    except (ImportError, RuntimeError) as error:
        problems[f"timm does not import: {error}"] = "Install torch and torchvision together, from one index."
    if {"onnxruntime", "onnxruntime-gpu"} <= installed.keys():
        problems["onnxruntime and onnxruntime-gpu overwrite each other's files."] = REINSTALL_RUNTIME
    return {
        "versions": {"mpcache": __version__, "python": platform.python_version(), **installed},
        "devices": _devices(problems),
        "onnx_providers": _providers(problems),
        "problems": [{"problem": problem, "remedy": remedy} for problem, remedy in problems.items()],
    }


def _devices(problems: dict[str, str]) -> list[Json]:
    names = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    names |= {f"cuda:{i}": torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())}
    if torch.backends.mps.is_available():
        names["mps"] = "Apple GPU"
    devices = []
    for device, name in names.items():
        try:
            ones = torch.ones(1, 1, 2, 2, device=device)
            torch.conv2d(ones, ones).item()  # on a GPU, this needs cuDNN too
            precision = fastest_precision(torch.device(device))
            devices.append({"device": device, "name": name, "precision": precision})
        except RuntimeError as error:
            problems[f"{device} fails: {error}"] = "Install a build of torch that supports this GPU."
    return devices


def _providers(problems: dict[str, str]) -> dict[str, bool]:
    try:
        from mpcache.export import runtime
    except ImportError as error:
        problems[f"onnxruntime does not import: {error}"] = REINSTALL_RUNTIME
        return {}
    starts = {name: runtime.provider_works(name) for name in runtime.listed_providers()}
    if not runtime.has_nvidia_driver():
        if not torch.backends.mps.is_available():
            problems["No NVIDIA GPU answers, so everything runs on the CPU."] = (
                "If there is one, install its driver (nvidia-smi must work) and check CUDA_VISIBLE_DEVICES; "
                "in Docker, pass --gpus all."
            )
        return starts
    if not torch.cuda.is_available():
        problem = f"There is an NVIDIA GPU, but torch (built for CUDA {torch.version.cuda}) cannot use it."
        problems[problem] = "Install a CUDA build of torch that the driver supports, or update the driver."
    if runtime.CUDA not in starts:
        problems["This onnxruntime has no CUDA provider."] = REINSTALL_RUNTIME
    elif not starts[runtime.CUDA]:
        problems["ONNX Runtime's CUDA provider cannot run a convolution."] = (
            'Install the CUDA libraries that it was built for: pip install "onnxruntime-gpu[cuda,cudnn]".'
        )
    if starts.get(runtime.TENSORRT) is False:
        found = _tensorrt_version()
        cause = f" TensorRT {found} is installed." if found not in (None, TENSORRT_VERSION) else ""
        problems[f"ONNX Runtime's TensorRT provider does not start.{cause}"] = (
            f"Only serving with TensorRT needs it: install TensorRT {TENSORRT_VERSION}, and put its "
            "libraries on the library path."
        )
    return starts


def _tensorrt_version() -> int | None:
    """The major version of the TensorRT that pip, or else the system, has installed."""
    versions = [found.version for found in metadata.distributions() if found.name.startswith("tensorrt")]
    versions.append((ctypes.util.find_library("nvinfer") or "").partition(".so.")[2])
    major = versions[0].partition(".")[0]
    return int(major) if major.isdecimal() else None
