"""What the rest of mpcache expects of a head."""

from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from mpcache.specs import Json


class Labelled(NamedTuple):
    summary: Tensor  # [images, summary width]
    labels: Tensor  # [images]


class Head(nn.Module):
    """Built as `Head(shape, classes, **options)`; called on Features; gives logits [batch, classes].

    A run stores `options` and the state dict, and builds the same head from them.
    """

    reads_tokens: ClassVar[bool] = True
    options: Json


class SolvedHead(Head):
    """A head that is fitted in one piece and not by the training loop."""

    def solve(self, train: Labelled, validation: Labelled | None) -> Json:
        """Set the parameters, and return what was chosen on the validation images."""
        raise NotImplementedError
