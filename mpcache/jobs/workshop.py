"""Where models are fitted and then scored. The test split is opened only when all is chosen."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from mpcache.data.dataset import Item
from mpcache.errors import DivergedError, MpcacheError
from mpcache.heads.head import Head
from mpcache.heads.objectives import OBJECTIVES, Objective, Regression
from mpcache.jobs.material import Material
from mpcache.progress import log
from mpcache.specs import REGRESSION, Json, to_json
from mpcache.training.cached_split import CachedSplit
from mpcache.training.fitting import Fitted, Fitter
from mpcache.training.frozen_heads import FrozenHeads
from mpcache.training.regimen import Regimen
from mpcache.training.results import Result, score
from mpcache.training.splits import Split
from mpcache.training.unfinished import Unfinished

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, kw_only=True)
class Workshop:
    material: Material
    open_split: Callable[[list[Item]], Split]
    regimen: Regimen
    seed: int
    precision: str
    balance: bool
    refit: bool = False
    unfinished: Unfinished | None = None
    more_settings: Json = field(default_factory=dict)
    with_test: bool = True

    def __post_init__(self) -> None:
        if self.balance and self.material.dataset.task == REGRESSION:
            raise MpcacheError(f"--balance is for classes, and {self.material.path} has regression targets.")
        if self.regimen.candidates > 1 and not self.material.items("val"):
            raise MpcacheError(
                f"{self.material.path} has no validation split to choose a rate on. "
                "Give one --lr and one --weight-decay."
            )

    def fit_and_score(self, fit: Callable[[Fitter], Mapping[Key, Fitted]]) -> dict[Key, Result]:
        task, names = self.material.dataset.targets
        training = self.open_split(self.material.items("train"))
        objective = OBJECTIVES[task](training.targets, len(names), self.balance)
        if (earlier := self.material.earlier) and isinstance(objective, Regression):
            objective.adopt_units(earlier.scale, earlier.shift)
        fitter = self._fitter(training, self._split("val"), objective)
        settings = self.settings | {
            "device": str(training.device),
            "ranks": training.ranks.count,
            "streamed": isinstance(training, CachedSplit) and training.is_streamed,
        }
        fitted = fit(fitter)
        validation_targets = fitter.validation.targets if fitter.validation else None
        del training, fitter  # their memory on the device is the next split's now
        if self.refit and validation_targets is not None:
            fitted = {key: self._refitted(fit, key, first, objective) for key, first in fitted.items()}
        test = self._split("test") if self.with_test else None
        results = score(task, list(fitted.values()), objective, validation_targets, test, settings)
        return dict(zip(fitted, results, strict=True))

    def fit_head(self, name: str, head: Head, mix: bool) -> Result:
        """On a frozen backbone."""
        shape = self.material.shape
        return self.fit_and_score(
            lambda fitter: FrozenHeads(fitter, shape, mix).fit({name: head}, self.seed)
        )[name]

    @property
    def settings(self) -> Json:
        return {
            "seed": self.seed,
            "precision": self.precision,
            "balance": self.balance,
            "refit": self.refit,
            **to_json(self.regimen),
            **self.more_settings,
        }

    def _fitter(self, training: Split, validation: Split | None, objective: Objective) -> Fitter:
        return Fitter(
            task=self.material.dataset.task,
            training=training,
            validation=validation,
            objective=objective,
            regimen=self.regimen,
            seed=self.seed,
            precision=self.precision,
            unfinished=self.unfinished,
        )

    def _refitted(
        self, fit: Callable[[Fitter], Mapping[Key, Fitted]], key: Key, first: Fitted, objective: Objective
    ) -> Fitted:
        """It keeps the first model's validation outputs: its own would be those of training images."""
        log.info("Refitting on the training and validation images, with the same choices.")
        both = self.open_split(self.material.items("train") + self.material.items("val"))
        try:
            again = fit(replace(self._fitter(both, None, objective), chosen=first.choices))[key]
        except DivergedError:  # as a plain error, it leaves the saved search in place
            raise MpcacheError(
                "The refit diverged. The same command with --no-refit keeps the model of the search."
            ) from None
        return replace(first, model=again.model, history=again.history, seconds=first.seconds + again.seconds)

    def _split(self, name: str) -> Split | None:
        items = self.material.items(name)
        return self.open_split(items) if items else None
