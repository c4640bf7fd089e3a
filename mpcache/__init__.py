"""Labelled images to a deployed classifier. The names in `__all__` are the public API; see docs/python.md.

Each job is imported on first use, so that importing mpcache does not import torch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from mpcache.errors import MpcacheError
from mpcache.version import __version__

# onnxruntime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from mpcache.estimator import MomentProbeClassifier
    from mpcache.jobs.audit import audit
    from mpcache.jobs.compact import compact
    from mpcache.jobs.compare import compare
    from mpcache.jobs.demo import demo
    from mpcache.jobs.doctor import doctor
    from mpcache.jobs.evaluate import evaluate
    from mpcache.jobs.export_onnx import export_onnx
    from mpcache.jobs.extract import extract
    from mpcache.jobs.fit import fit
    from mpcache.jobs.info import info
    from mpcache.jobs.load import load
    from mpcache.jobs.predict import predict
    from mpcache.jobs.probe import probe
    from mpcache.jobs.recall import recall
    from mpcache.jobs.verify import verify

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
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mpcache' has no attribute {name!r}")
    module = "estimator" if name == "MomentProbeClassifier" else f"jobs.{name}"
    return getattr(importlib.import_module(f"mpcache.{module}"), name)


def __dir__() -> list[str]:
    return __all__
