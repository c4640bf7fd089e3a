"""What the rest of mpcache expects of a tuning."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from torch import nn

from mpcache.backbones.backbone import Backbone


class Start(Enum):
    FRESH = auto()  # as its paper initialises it
    NEUTRAL = auto()  # changing no feature, if the method has such a state
    STORED = auto()  # a run's values are about to be loaded


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Base class of tunings. Its fields are the options that a run stores and TuningOptions declares."""

    families: ClassVar[tuple[str, ...] | None] = None  # None: any backbone
    families_from_block: ClassVar[tuple[str, ...] | None] = None  # a further limit, with --from-block
    takes_text: ClassVar[bool] = False  # whether it also works on a text encoder
    can_drop_tokens: ClassVar[bool] = True  # whether a step can take a sample of a cached block's tokens
    learning_rate: ClassVar[float]

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        """Change a frozen backbone in place, and return the module that now turns images into Features."""
        raise NotImplementedError


class Foldable(nn.Module):
    """A module that has a cheaper equivalent for inference."""

    def folded(self) -> nn.Module:
        raise NotImplementedError
