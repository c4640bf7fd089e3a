"""A trained model and labelled images → its figures."""

from pathlib import Path

from mpcache.config.inputs import SourceConfig
from mpcache.config.setting import given_values
from mpcache.files import StrPath
from mpcache.inference.opening import open_classifier
from mpcache.inference.scoring import score_model
from mpcache.isolation import isolated
from mpcache.specs import Json


@isolated
def evaluate(
    model: StrPath,
    source: StrPath,
    *,
    split: str | None = None,
    restrict: str = "auto",
    min_confidence: float | None = None,
    root: StrPath | None = None,
    path_column: str | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_separator: str | None = None,
    decimal_mark: str | None = None,
    label_case: str | None = None,
    class_depth: int | str | None = None,
    device: str = "auto",
    precision: str = "fp32",
    strict: bool = False,
) -> Json:
    """Accuracy on the validation and test splits, or on `split`. Classes are matched by name.

    Images in a source that has no splits count as its test split. With `min_confidence`, `answered` gives
    the share of each split that reaches it, and the accuracy on those images.
    """
    config = SourceConfig.build(given_values(locals()))
    return score_model(
        open_classifier(Path(model), device, precision),
        Path(source),
        config,
        split,
        restrict,
        strict,
        min_confidence,
        text_column,
    )
