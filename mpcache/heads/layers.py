"""The pieces that several heads are built from."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from mpcache.errors import MpcacheError
from mpcache.specs import FeatureShape

MAX_CLASSIFIER_WEIGHTS = 2_000_000_000


def zero_classifier(inputs: int, classes: int) -> nn.Linear:
    """Build a linear layer of zeros. Random weights are noise that a short training never fully removes."""
    if inputs * classes > MAX_CLASSIFIER_WEIGHTS:
        raise MpcacheError(
            f"A classifier of {inputs:,} inputs and {classes:,} classes passes the limit of "
            f"{MAX_CLASSIFIER_WEIGHTS:,} weights. Use a smaller --width, or another head."
        )
    classifier = nn.Linear(inputs, classes)
    nn.init.zeros_(classifier.weight)
    nn.init.zeros_(classifier.bias)
    return classifier


def standardiser(width: int, wanted: bool) -> nn.Module:
    """The BatchNorm that MAE's linear probe has before its classifier."""
    return nn.BatchNorm1d(width, eps=1e-6, affine=False) if wanted else nn.Identity()


def require_covariance(shape: FeatureShape) -> None:
    if shape.tokens < 2:
        raise MpcacheError(
            "The backbone gives one token an image, and one token has no covariance. "
            "Use --head linear, or extract with a larger --img-size or a smaller --pool."
        )


def full_precision(values: Tensor) -> AbstractContextManager[object]:
    """Suspends mixed precision on the device of `values`."""
    device = values.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
