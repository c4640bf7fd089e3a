"""Choosing on validation which of a cache's blocks a head reads."""

from dataclasses import replace

from mpcache.config.training import TrainConfig
from mpcache.devices import Hardware
from mpcache.errors import MpcacheError
from mpcache.progress import log
from mpcache.training.data import TrainingData
from mpcache.training.recording import TrainingResult
from mpcache.training.trainer import Trainer


class BlockSearch:
    """Trains the head on each cached block. Only the best one is refitted, and scored on the test split."""

    def __init__(self, config: TrainConfig, data: TrainingData, hardware: Hardware) -> None:
        assert data.cache
        layout, refusals = data.cache.layout, {}
        self.trainers: dict[int, Trainer] = {}
        for block in filter(None, (layout.depth, *reversed(layout.block_numbers))):  # a tie goes to the last
            try:
                self.trainers[block] = Trainer(replace(config, blocks=(block,)), data, hardware)
            except MpcacheError as error:  # such as a cache that has no tokens of the last block
                refusals[block] = error
        if not self.trainers:
            raise next(iter(refusals.values()))
        for block, refusal in refusals.items():
            log.warning("Block %d is left out. %s", block, refusal)

    @staticmethod
    def applies(config: TrainConfig, data: TrainingData) -> bool:
        has_choice = data.cache and data.cache.layout.blocks and data.dataset.split("val")
        return bool(has_choice) and not (config.blocks or config.runs_backbone)

    def train(self) -> list[TrainingResult]:
        searches, losses = {}, {}
        for block, trainer in self.trainers.items():
            log.info("Trying block %d.", block)
            searches[block] = trainer.search()
            losses[block] = searches[block].validation_loss()
        best = min(losses, key=losses.__getitem__)
        tried = ", ".join(f"{loss:.3g} for block {block}" for block, loss in losses.items())
        log.info("Chose block %d. The validation loss is %s.", best, tried)
        [fitted] = searches[best].fitted
        fitted.seconds = sum(one.seconds for search in searches.values() for one in search.fitted)
        fitted.choices = fitted.choices | {"blocks": [best]}
        return self.trainers[best].train(searched=searches[best])
