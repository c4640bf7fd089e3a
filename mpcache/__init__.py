"""Labelled images to a deployed classifier. The names in `__all__` are the public API; see docs/python.md.

Each job is imported on first use, so that importing mpcache does not import torch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from mpcache.errors import MpcacheError
from mpcache.runtime.version import __version__

# onnxruntime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from mpcache.api.audit import audit
    from mpcache.api.compare import compare
    from mpcache.api.demo import demo
    from mpcache.api.doctor import doctor
    from mpcache.api.export_onnx import export_onnx
    from mpcache.api.extract import extract
    from mpcache.api.fit import fit
    from mpcache.api.inference import evaluate, load, predict
    from mpcache.api.info import info
    from mpcache.api.probe import probe
    from mpcache.api.recall import recall
    from mpcache.api.suggest import suggest
    from mpcache.api.upkeep import compact, verify
    from mpcache.estimator import MomentProbeClassifier

__all__ = [
    "MomentProbeClassifier",
    "MpcacheError",
    "__version__",
    "audit",
    "compact",
    "compare",
    "demo",
    "doctor",
    "evaluate",
    "export_onnx",
    "extract",
    "fit",
    "info",
    "load",
    "predict",
    "probe",
    "recall",
    "suggest",
    "verify",
]


_SHARED_MODULES = {
    "MomentProbeClassifier": "estimator",
    "compact": "api.upkeep",
    "verify": "api.upkeep",
    "evaluate": "api.inference",
    "load": "api.inference",
    "predict": "api.inference",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mpcache' has no attribute {name!r}")
    module = _SHARED_MODULES.get(name, f"api.{name}")
    return getattr(importlib.import_module(f"mpcache.{module}"), name)


def __dir__() -> list[str]:
    return __all__
