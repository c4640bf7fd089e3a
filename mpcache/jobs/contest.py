"""One cache's part in a comparison."""

from dataclasses import replace
from pathlib import Path

from mpcache.errors import MpcacheError
from mpcache.heads.head import Head, SolvedHead
from mpcache.jobs.material import Material
from mpcache.jobs.recording import Model, Trained
from mpcache.jobs.setup import Setup
from mpcache.progress import log
from mpcache.report.standings import Contender, Trial
from mpcache.training.fitting import Fitted, Fitter
from mpcache.training.frozen_heads import FrozenHeads

REFERENCE = "linear"


class Contest:
    """Building it refuses all that can be refused. Heads that were not asked for by name are left out."""

    def __init__(
        self,
        material: Material,
        names: list[str],
        are_named: bool,
        setup: Setup,
        seeds: int,
        folder: Path,
        prefix: str,
    ) -> None:
        self.material, self.folder, self.prefix = material, folder, prefix
        self.seeds = range(setup.seed, setup.seed + seeds)
        heads = {}
        for name in names:
            try:
                heads[name] = self._new_head(name, setup.seed)
            except MpcacheError as error:
                if are_named:
                    raise
                log.warning("%s is left out. %s", name, error)
        self.names = list(heads)
        self.solved = {name for name, head in heads.items() if isinstance(head, SolvedHead)} | {REFERENCE}
        self.workshop = setup.on_cache(material, list(heads.values()))

    def hold(self, scratch: Path) -> list[tuple[Contender, Contender]]:
        """Each head, with the linear probe to measure it against. Their runs are saved in `scratch`."""
        log.info("Comparing on %s.", self.material.path)
        trials: dict[str, list[Trial]] = {}
        for (name, seed), result in self.workshop.fit_and_score(self._fit).items():
            result = replace(result, settings=result.settings | {"seed": seed})
            is_repeated = len(self.seeds) > 1 and name not in self.solved
            run = f"{self.prefix}{name}" + f"-seed{seed}" * is_repeated
            trials.setdefault(name, []).append(Trial(seed, str(self.folder / run), result))
            if name in self.names:
                trained = Trained(self.material, Model(name, {}, None, {}), result)
                trained.as_run(trained.summary(result.fitted.seconds), {}, {}).save(scratch / run)
        contenders = {name: self.material.contender(name, None, found) for name, found in trials.items()}
        return [(contenders[name], contenders[REFERENCE]) for name in self.names]

    def _fit(self, fitter: Fitter) -> dict[tuple[str, int], Fitted]:
        frozen = FrozenHeads(fitter, self.material.shape, mix=True)
        fitted: dict[tuple[str, int], Fitted] = {}
        for seed in self.seeds:
            # Solved heads have no randomness to repeat.
            names = [
                n
                for n in dict.fromkeys([REFERENCE, *self.names])
                if seed == self.seeds[0] or n not in self.solved
            ]
            heads = {name: self._new_head(name, seed) for name in names}
            fitted |= {(name, seed): one for name, one in frozen.fit(heads, seed).items()}
        return fitted

    def _new_head(self, name: str, seed: int) -> Head:
        head = Model(name, {}, None, {}).new_head(self.material, seed)
        if head.reads_tokens and self.material.cache:
            self.material.cache.require_tokens()
        return head
