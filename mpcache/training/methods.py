"""What is fitted: a head on a frozen backbone. TunedNetwork extends this to a head with a tuning."""

from mpcache.config.training import LIVE, TrainConfig
from mpcache.heads.head import Head, SolvedHead
from mpcache.heads.linear import LinearProbe
from mpcache.runtime.progress import log
from mpcache.specs import Json
from mpcache.training.data import TrainingData
from mpcache.training.dry_run import Cost
from mpcache.training.fitting import Fitter
from mpcache.training.schedule import Schedule
from mpcache.training.scoring import Fitted


class Method:
    def __init__(self, config: TrainConfig, data: TrainingData, head: Head) -> None:
        self.config = config
        self.data = data
        self.head = head
        self.tuning_options: Json = {}

    def prepare(self, schedule: Schedule, precision: str) -> Cost:
        """Refuse what cannot train, and measure a slow method's rates. A head's are negligible."""
        return Cost(0.0, 0.0)

    def expected_seconds(self, schedule: Schedule, cost: Cost, with_test: bool) -> float:
        return 0.0

    def pruning(self, fitted: Fitted) -> Json | None:
        return None

    def fit(self, fitter: Fitter) -> Fitted:
        config = self.config
        head = self.head
        if isinstance(head, SolvedHead) and head.is_solved_with(config.optimisation.optimiser):
            is_unaugmented = config.mode == LIVE and not config.reads_text
            log.info(
                "Solving %s%s.", config.head, " on the plain images, with no augmentation" * is_unaugmented
            )
            return self._linear_probe(fitter) if type(head) is LinearProbe else fitter.solve(head)
        mixes = config.mix and head.mixes_in_linear and (fitter.validation or fitter.chosen)
        fitter.announce(config.head)
        return fitter.train(head, self._linear_probe(fitter) if mixes else None)

    def _linear_probe(self, fitter: Fitter) -> Fitted:
        """It is solved once, however many candidates on this data mix it in."""

        def solve() -> Fitted:
            return fitter.solve(LinearProbe(self.data.shape, fitter.objective.outputs))

        return solve() if fitter.chosen else self.data.shared(("linear", self.config.balance), solve)
