"""Fitting one or more heads on a frozen backbone. Those that take gradient steps share each pass."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from mpcache.config.training import LIVE, TrainConfig
from mpcache.heads.head import Head, SolvedHead
from mpcache.heads.linear import LinearProbe
from mpcache.progress import log
from mpcache.training.data import TrainingData
from mpcache.training.fitting import Fitted, Fitter


class FrozenHeads:
    def __init__(
        self, config: TrainConfig, data: TrainingData, names: Sequence[str], seeds: Sequence[int]
    ) -> None:
        self.config, self.data = config, data
        self.heads = {name: data.new_head(replace(config, head=name), seeds[0]) for name in names}
        self.solved = [
            name for name in names if self.heads[name].is_solved_with(config.optimisation.optimiser)
        ]
        # A solved head has no randomness, so only the first seed fits it.
        self.rows = [
            (name, seed) for seed in seeds for name in names if seed == seeds[0] or name not in self.solved
        ]

    def fit(self, fitter: Fitter) -> list[Fitted]:
        """One model for each of the `rows`."""
        # The linear probe is solved once, however many heads and seeds mix it in.
        linear = cache(lambda: fitter.solve(LinearProbe(self.data.shape, fitter.objective.outputs)))
        fitted: dict[tuple[str, int], Fitted] = {}
        for name in self.solved:
            log.info(
                "Solving %s%s.",
                name,
                " on the plain images, with no augmentation"
                if self.config.mode == LIVE and not self.config.reads_text
                else "",
            )
            head = self.heads[name]
            assert isinstance(head, SolvedHead)
            fitted[name, self.rows[0][1]] = linear() if type(head) is LinearProbe else fitter.solve(head)
        names = [name for name in self.heads if name not in self.solved]
        for seed in sorted({seed for name, seed in self.rows if name in names}):
            heads = [self._head(name, seed) for name in names]
            can_choose_share = fitter.validation or fitter.chosen
            mixes = self.config.mix and can_choose_share and any(head.mixes_in_linear for head in heads)
            fitter.announce(", ".join(names))
            trained = replace(fitter, seed=seed).train(heads, linear() if mixes else None)
            fitted |= {(name, seed): one for name, one in zip(names, trained, strict=True)}
        return [fitted[row] for row in self.rows]

    def _head(self, name: str, seed: int) -> Head:
        is_first = seed == self.rows[0][1]
        return self.heads[name] if is_first else self.data.new_head(replace(self.config, head=name), seed)
