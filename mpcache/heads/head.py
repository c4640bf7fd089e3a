"""What the rest of mpcache expects of a head."""

from collections.abc import Iterator
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from mpcache.features import Batch, Features, Labelled, Projection
from mpcache.heads.objectives import Objective
from mpcache.specs import Json
from mpcache.tasks.task import Serving


class Examples(Protocol):
    """A split, as a solved head sees it."""

    def __len__(self) -> int: ...

    @property
    def groups(self) -> Tensor:
        """A number for each image, which related images share."""
        ...

    def summaries(self, views: bool = False) -> Labelled:
        """Return the plain images' summaries and, with `views`, those of any cached augmented views."""
        ...

    def in_order(self, whole: bool = False) -> Iterator[Batch]:
        """Yield the plain images with all their tokens: this rank's consecutive share, or the whole split."""
        ...


class Head(nn.Module):
    """Built as `Head(shape, classes, **options)`; called on Features; gives logits [batch, classes].

    A run stores `options` and the state dict, and builds the same head from them.
    """

    reads_tokens: bool = True
    is_trainable: ClassVar[bool] = True  # by gradient steps, and so together with a tuning
    tasks: ClassVar[tuple[str, ...]] = ("classification",)
    learning_rate: ClassVar[float] = 1.5e-3
    can_mix_in_linear: ClassVar[bool] = False  # whether it has a `mix_in`
    options: Json

    @classmethod
    def is_solved_with(cls, optimiser: str | None) -> bool:
        """Whether the head is fitted by `solve`, and not by gradient steps."""
        return False

    def start_on_axes(self) -> None:
        """Adapt a new head's weights to tokens that lie on their principal axes."""

    def mix_in(self, linear: nn.Linear, weight: float) -> None:
        """Become (1 - weight) times this head plus `weight` times a linear probe on the summary."""
        raise NotImplementedError


class SolvedHead(Head):
    """A head that, on a frozen backbone, is fitted by a solver and not by the training loop."""

    is_trainable = False

    @classmethod
    def is_solved_with(cls, optimiser: str | None) -> bool:
        """Whether to call `solve`. A head that is also trainable is trained if an optimiser is named."""
        return not (cls.is_trainable and optimiser)

    def solve(self, train: Examples, validation: Examples | None, objective: Objective, chosen: Json) -> Json:
        """Fit the parameters and return the chosen settings. A refit passes them back as `chosen`."""
        raise NotImplementedError


class CalibratedHead(nn.Module):
    """Gives a head's outputs as they are served."""

    scale: Tensor
    shift: Tensor

    def __init__(self, head: Head, serving: Serving, projection: Projection | None = None) -> None:
        super().__init__()
        self.projection = projection
        self.head = head
        self.register_buffer("scale", torch.tensor(serving.scale))
        self.register_buffer("shift", torch.tensor(serving.shift))

    def forward(self, features: Features) -> Tensor:
        if self.projection:
            features = features._replace(tokens=self.projection(features.tokens))
        return self.head(features) * self.scale + self.shift
