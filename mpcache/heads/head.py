"""What the rest of mpcache expects of a head."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from mpcache.errors import MpcacheError
from mpcache.features import Batch, Features
from mpcache.heads.objectives import Objective
from mpcache.specs import CLASSIFICATION, FeatureShape, Json

MAX_CLASSIFIER_WEIGHTS = 2_000_000_000


class Labelled(NamedTuple):
    summary: Tensor  # [images, summary width]
    targets: Tensor


class Examples(Protocol):
    """A split, as a solved head sees it."""

    def __len__(self) -> int: ...

    def summaries(self, views: bool = False) -> Labelled:
        """Of the plain images, and with `views` also of any augmented ones that a cache holds."""
        ...

    def in_order(self, whole: bool = False) -> Iterator[Batch]:
        """The plain images with all their tokens: this rank's consecutive share, or the whole split."""
        ...


class Head(nn.Module):
    """Built as `Head(shape, classes, **options)`; called on Features; gives logits [batch, classes].

    A run stores `options` and the state dict, and builds the same head from them.
    """

    reads_tokens: ClassVar[bool] = True
    is_trainable: ClassVar[bool] = True  # by gradient steps, and so together with a tuning
    tasks: ClassVar[tuple[str, ...]] = (CLASSIFICATION,)
    learning_rate: ClassVar[float] = 1.5e-3
    options: Json


class SolvedHead(Head):
    """On a frozen backbone, it is fitted in one piece and not by the training loop."""

    is_trainable = False

    @classmethod
    def is_solved_with(cls, optimiser: str | None) -> bool:
        """One that can also take gradient steps does so if the user names an optimiser."""
        return not (cls.is_trainable and optimiser)

    def solve(self, train: Examples, validation: Examples | None, objective: Objective, chosen: Json) -> Json:
        """Set the parameters, and return what was chosen. A refit gets that back as `chosen`, to keep."""
        raise NotImplementedError


class Served(nn.Module):
    """A head with its temperature folded in or, for regression, the targets' unit."""

    scale: Tensor
    shift: Tensor

    def __init__(self, head: Head, scale: list[float], shift: list[float]) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("scale", torch.tensor(scale))
        self.register_buffer("shift", torch.tensor(shift))

    def forward(self, features: Features) -> Tensor:
        return self.head(features) * self.scale + self.shift


def zero_classifier(inputs: int, classes: int) -> nn.Linear:
    """A random classifier is noise that a short training never fully removes."""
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
