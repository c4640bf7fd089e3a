"""From a new head to the best fitted one. The test split never comes here."""

from dataclasses import dataclass, field

from mpcache.heads.head import Head, SolvedHead
from mpcache.heads.linear import LinearProbe
from mpcache.heads.mp import MomentProbe
from mpcache.specs import Json
from mpcache.training.loop import train
from mpcache.training.recipe import Recipe
from mpcache.training.selection import choose
from mpcache.training.sources import CachedSplit


@dataclass(frozen=True, kw_only=True)
class Fitted:
    head: Head
    choices: Json = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    validation_metrics: dict[str, float] | None = None  # if choosing has already measured them


def fit_solved(head: SolvedHead, training: CachedSplit, validation: CachedSplit | None) -> Fitted:
    choices = head.to(training.device).solve(
        training.summaries(), validation.summaries() if validation else None
    )
    return Fitted(head=head.eval(), choices=choices)


def fit_trained(
    head: Head,
    linear: LinearProbe | None,
    training: CachedSplit,
    validation: CachedSplit | None,
    recipe: Recipe,
    *,
    seed: int,
    precision: str,
) -> Fitted:
    """`linear`, if given, is fitted too and mixed into the head as far as validation advises."""
    candidates = train(head, training, recipe, seed=seed, precision=precision, ranks=training.ranks)
    if validation is None or (linear is None and len(candidates) == 1):
        only = candidates[0]
        return Fitted(head=only.model, choices={"learning_rate": only.learning_rate}, losses=only.losses)
    choices = fit_solved(linear, training, validation).choices if linear else {}
    choice = choose([candidate.model for candidate in candidates], linear, validation)
    best = candidates[choice.head]
    if linear:
        assert isinstance(best.model, MomentProbe)
        best.model.mix_in(linear.classifier, choice.linear_share)
        choices["linear_share"] = choice.linear_share
    choices["learning_rate"] = best.learning_rate
    return Fitted(head=best.model, choices=choices, losses=best.losses, validation_metrics=choice.metrics)
