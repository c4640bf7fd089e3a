"""Running ONNX files. The only importer of onnxruntime, and free of torch."""

import ctypes
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from mpcache.errors import MpcacheError
from mpcache.export.metadata import IMAGES, Metadata
from mpcache.runtime.host import usable_cores
from mpcache.runtime.progress import log
from mpcache.specs import check_classes, sides, size_text

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
CUDA_PROBLEM = "ONNX Runtime's CUDA provider does not work. Run `mpcache doctor` to see why"
TRIAL_MODEL = """<ir_version: 8, opset_import: ["": 18]>
trial (float[1, 1, 2, 2] x, float[1, 1, 2, 2] w) => (float[1, 1, 1, 1] y) { y = Conv(x, w) }"""
FATAL_ONLY = 4
SPIN_MICROSECONDS = 100  # an idle thread then sleeps, and leaves its core to the decoders


class Session:
    def __init__(self, path: Path, device: str = "auto") -> None:
        if not path.is_file():
            raise MpcacheError(f"{path} does not exist. Make it with `mpcache export-onnx`.")
        require_device(device)
        wants_cuda = device.startswith("cuda") or (device == "auto" and has_nvidia_driver())
        # TF32 would move probabilities by about as much as the self-check allows.
        options = {"device_id": int(device.partition(":")[2] or 0), "use_tf32": 0}
        try:
            self._session = _start(os.fspath(path), CUDA if wants_cuda else CPU, options)
            self.metadata = Metadata.decode(path, self._session.get_modelmeta().custom_metadata_map)
        except MpcacheError:
            raise
        except KeyError as error:
            raise MpcacheError(f"{path} was not exported by mpcache: its metadata lacks {error}.") from None
        except Exception as error:  # onnxruntime's exceptions share no base class
            raise MpcacheError(f"ONNX Runtime cannot load {path}. Export it again. ({error})") from None
        # A provider that fails to start is replaced by the CPU without an error; only this call tells.
        self.provider: str = self._session.get_providers()[0]
        if wants_cuda and self.provider != CUDA:
            if device != "auto":
                raise _no_provider(device)
            log.warning("%s. Using the CPU.", CUDA_PROBLEM)
        self.inputs: dict[str, list[int | str]] = {i.name: i.shape for i in self._session.get_inputs()}
        try:
            self._check_metadata()
        except ValueError as error:
            raise MpcacheError(
                f"The metadata of {path} does not fit its graph: {error}. Undo any edit, or export it again."
            ) from None

    @property
    def takes_images(self) -> bool:
        return IMAGES in self.inputs

    def run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Run the model, and return logits and probabilities, or a regression's values; then any novelty."""
        return self._session.run(self.metadata.output_names, {name: inputs[name] for name in self.inputs})

    def _check_metadata(self) -> None:
        task = self.metadata.task
        preprocessing = self.metadata.backbone.preprocessing
        outputs = {output.name: output.shape for output in self._session.get_outputs()}
        if missing := [name for name in self.metadata.output_names if name not in outputs]:
            raise ValueError(f"its task is {task}, but the model has no output called {missing[0]}")
        check_classes(self.metadata.classes, outputs[task.output_names[0]][-1])
        if self.takes_images and self.inputs[IMAGES][1:3] != list(sides(preprocessing.crop)):
            crop = size_text(preprocessing.crop)
            raise ValueError(f"it crops to {crop} pixels, but the model takes {self.inputs[IMAGES][1]}")


def outputs_on_cpu(path: Path, batches: Iterable[dict[str, np.ndarray]]) -> Iterator[list[np.ndarray]]:
    """Run any graph, and yield all its outputs for each batch."""
    session = _start(os.fspath(path), CPU, {})
    return (session.run(None, batch) for batch in batches)


def require_device(device: str) -> None:
    """Check the device, as far as that is possible before a model is loaded."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise MpcacheError(f"An ONNX file runs on the devices auto, cpu, cuda or cuda:N, not on {device!r}.")
    if device.startswith("cuda") and not has_nvidia_driver():
        raise MpcacheError(
            f"The device {device} was asked for, but there is no CUDA GPU with a working driver. "
            "Run `mpcache doctor`, or use --device cpu."
        )


def has_nvidia_driver() -> bool:
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def listed_providers() -> list[str]:
    """List the providers that ONNX Runtime was built with, whether or not they can start."""
    return [name for name in (TENSORRT, CUDA, CPU) if name in onnxruntime.get_available_providers()]


def provider_works(provider: str) -> bool:
    """Run a convolution, since a provider starts without cuDNN and fails only at the first one."""
    if provider != CPU and not has_nvidia_driver():
        return False
    import onnx.parser  # serving does without it

    ones = np.ones((1, 1, 2, 2), np.float32)
    try:
        session = _start(onnx.parser.parse_model(TRIAL_MODEL).SerializeToString(), provider, {})
        session.run(None, {"x": ones, "w": ones})
    except Exception:  # onnxruntime's exceptions share no base class
        return False
    return session.get_providers()[0] == provider


def runs_on_cuda(device: str) -> bool:
    """Whether a file would run on a GPU. If one was asked for and cannot be used, refuse."""
    require_device(device)
    works = device != "cpu" and provider_works(CUDA)
    if device.startswith("cuda") and not works:
        raise _no_provider(device)
    return works


def _no_provider(device: str) -> MpcacheError:
    return MpcacheError(f"The device {device} was asked for, but {CUDA_PROBLEM}, or use --device cpu.")


def _start(model: str | bytes, provider: str, gpu_options: dict[str, int]) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    cores = usable_cores()
    if cores != os.cpu_count():  # the runtime's own count ignores a container's quota
        options.intra_op_num_threads = cores
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(SPIN_MICROSECONDS))
    providers: list[Any] = [CPU]
    with redirect_stdout(io.StringIO()):  # it prints its fallbacks, and stdout is for results
        if provider != CPU and provider in listed_providers():
            onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed, without torch
            providers.insert(0, (provider, gpu_options))
        session = onnxruntime.InferenceSession(model, options, providers=providers)
    session.disable_fallback()
    return session
