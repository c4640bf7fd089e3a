"""Fitting several heads on one frozen backbone. Those that take gradient steps share each pass."""

from collections.abc import Mapping
from functools import cache

from mpcache.heads.head import Head, SolvedHead
from mpcache.heads.linear import LinearProbe
from mpcache.heads.mp import takes_mix
from mpcache.progress import log
from mpcache.specs import FeatureShape
from mpcache.training.fitting import Fitted, Fitter


class FrozenHeads:
    """The linear probe is solved once, however many seeds mix it in."""

    def __init__(self, fitter: Fitter, shape: FeatureShape, mix: bool) -> None:
        self._fitter, self._mixes = fitter, mix and bool(fitter.validation or fitter.chosen)
        self._linear = cache(lambda: fitter.solve(LinearProbe(shape, fitter.objective.outputs)))

    def fit(self, heads: Mapping[str, Head], seed: int) -> dict[str, Fitted]:
        trained: dict[str, Head] = {}
        fitted = {}
        for name, head in heads.items():
            if isinstance(head, SolvedHead) and head.is_solved_with(self._fitter.regimen.optimiser):
                log.info("Solving %s.", name)
                fitted[name] = self._linear() if type(head) is LinearProbe else self._fitter.solve(head)
            else:
                trained[name] = head
        if trained:
            fitter = self._fitter.with_seed(seed)
            fitter.announce(", ".join(trained))
            has_mp = any(map(takes_mix, trained.values()))
            fitted |= fitter.train(trained, self._linear() if self._mixes and has_mp else None)
        return {name: fitted[name] for name in heads}
