"""Fitting a head together with a tuning of the backbone."""

from dataclasses import replace

import torch
from torch import Tensor

from mpcache.config.training import TrainConfig
from mpcache.errors import MpcacheError, shortlist
from mpcache.features import BlockOutput
from mpcache.heads.head import Head
from mpcache.runs.restoring import load_tuning, restore_head
from mpcache.runs.run import Run
from mpcache.runtime.devices import Hardware, seeded
from mpcache.runtime.display import blocks_text
from mpcache.runtime.progress import log
from mpcache.specs import Json, differences, to_json
from mpcache.training.cached_split import StartingBlock
from mpcache.training.data import TrainingData
from mpcache.training.dry_run import Cost, Inputs, dry_run
from mpcache.training.fitting import Fitter
from mpcache.training.methods import Method
from mpcache.training.network import Network, trainable
from mpcache.training.pruning import PruningSearch, describe_pruning, require_prunable
from mpcache.training.schedule import Schedule
from mpcache.training.scoring import Fitted
from mpcache.tuning.tuned import Tuned, tuning_named
from mpcache.tuning.tuning import Start, Tuning

WARM_HEAD_LR = 1e-4
TOKEN_FRACTION = 1 / 4
FEWEST_TOKENS = 48  # of a cached block, in a step


def _require_same_model(earlier: Run, config: TrainConfig) -> None:
    """Options that the user leaves out are taken from the earlier run."""
    if earlier.blocks:
        raise MpcacheError(
            f"Training cannot continue from {config.tuning.init}: its head reads "
            f"{blocks_text(earlier.blocks)}, and a tuning's head reads the last. Make that run with --blocks "
            "set to the last block, or leave out --init."
        )
    if earlier.bases:
        _refuse(["head reads compact tokens, and a tuning's head reads whole ones"], config)
    recorded: Json = {"head": earlier.head, **earlier.head_options}
    wanted: Json = {"head": config.head, **config.head_options.given()}
    if earlier.tuning:
        recorded |= {"tuning": earlier.tuning, "--from-block": earlier.from_block, **earlier.tuning_options}
        wanted |= {"tuning": config.tune, "--from-block": config.tuning.from_block}
        wanted |= config.tuning.options.given()
    _refuse(differences(recorded, recorded | wanted), config)


def continued_head(earlier: Run, data: TrainingData, config: TrainConfig) -> Head:
    _refuse(earlier.backbone.conflicts_with(data.backbone), config)
    _refuse(differences({"task": earlier.task}, {"task": data.dataset.task}), config)
    if earlier.classes != data.dataset.classes:
        odd = sorted(set(earlier.classes) ^ set(data.dataset.classes))
        _refuse([f"classes differ, in {shortlist(odd) or 'their order'}"], config)
    return restore_head(earlier).head.requires_grad_()


def _refuse(differing: list[str], config: TrainConfig) -> None:
    if differing:
        raise MpcacheError(
            f"Training cannot continue from {config.tuning.init}: its {'; '.join(differing[:5])}. "
            "Use the same settings and data, or leave out --init."
        )


def configured_tuning(config: TrainConfig, earlier: Run | None) -> Tuning:
    assert config.tune
    if earlier:
        _require_same_model(earlier, config)
    options = earlier.tuning_options if earlier and earlier.tuning else config.tuning.options.given()
    tuning = tuning_named(config.tune, options)
    if config.tuning.prunes:
        require_prunable(tuning)
    return tuning


class TunedNetwork(Method):
    def __init__(self, config: TrainConfig, data: TrainingData, hardware: Hardware) -> None:
        assert data.model
        self.hardware = hardware
        earlier = data.earlier
        tuning = configured_tuning(config, earlier)
        head = continued_head(earlier, data, config) if earlier else data.new_head(config)
        with seeded(config.seed + 1):  # the head has drawn from the seed itself
            start = Start.NEUTRAL if earlier else Start.FRESH
            tuned = Tuned(data.model, tuning, start, config.tuning.from_block)
        if earlier and earlier.tuning:
            load_tuning(earlier, tuned)
        self.network = Network(tuned, head).to(hardware.device)
        self.search: PruningSearch | None = None

        steps = config.optimisation
        if not (steps.lr or steps.base_lr):  # the user's --lr holds for both; by default, each has its own
            head_lr = steps.head_lr or (WARM_HEAD_LR if earlier else data.head_lr(head))
            steps = replace(steps, lr=(tuning.learning_rate,), head_lr=head_lr)
        if config.cached_block:
            steps = replace(steps, train_tokens=_tokens_in_a_step(config, tuning, data, config.cached_block))
        super().__init__(replace(config, optimisation=steps), data, head)
        self.tuning_options = to_json(tuning)

    def prepare(self, schedule: Schedule, precision: str) -> Cost:
        """Try one pass, to refuse what cannot train and to measure the speed of all ranks together."""
        config = self.config
        ranks = self.hardware.ranks.count
        if config.tuning.prunes:
            self.search = PruningSearch(self.network, config.tuning, "val" in self.data.dataset.split_sizes)
        batch = schedule.images_in_a_pass(ranks)
        image = torch.from_numpy(self.data.trial_input).to(self.hardware.device)
        whole: Inputs = image
        sampled = whole
        if config.cached_block:
            whole, sampled = self._block_examples(image, schedule.train_tokens)
        cost = dry_run(self.network, sampled, whole, batch, precision, self.hardware.device)
        if not trainable(self.network.backbone):
            raise MpcacheError(
                f"--tune {config.tune}, with these options, trains nothing that the {config.head} head reads."
            )
        return Cost(cost.scoring / ranks, cost.training / ranks)

    def fit(self, fitter: Fitter) -> Fitted:
        fitter.announce(f"{self.config.head} with {self.config.tune}")
        if self.search and fitter.chosen:
            return self.search.refit(fitter)
        fitted = fitter.train(self.network)
        return self.search.run(fitter, fitted) if self.search else fitted

    def pruning(self, fitted: Fitted) -> Json | None:
        return self.search.report if self.search else describe_pruning(fitted.model)

    def expected_seconds(self, schedule: Schedule, cost: Cost, with_test: bool) -> float:
        train, val, test = (len(self.data.dataset.split(name)) for name in ("train", "val", "test"))
        epochs = schedule.all_epochs
        search = self.search
        validations = 1 if self.config.cached_block else epochs + 1
        one_training = epochs * train * cost.training + validations * val * cost.scoring
        seconds = 0 if self.is_searched else schedule.candidates * one_training
        if with_test:
            seconds += test * cost.scoring
        for_novelty = min(train, self.data.novelty_sample) + min(val, self.data.novelty_sample)
        seconds += for_novelty * cost.scoring
        if self.config.refit and val:
            seconds += epochs * (train + val) * cost.training
        if search:
            seconds += search.retrainings * one_training + search.scoring_passes * train * cost.training
            message = "Pruning adds scoring passes (%d) and whole retrainings (%d)."
            log.info(message, search.scoring_passes, search.retrainings)
        return seconds

    @torch.no_grad()
    def _block_examples(self, image: Tensor, kept: int) -> tuple[BlockOutput, BlockOutput]:
        """An image as the cache gives it for scoring, and as it gives it for a step."""
        cut = self.network.backbone.inner
        whole = cut.frozen_output(image)
        prefix = cut.first.blocks.prefix
        if prefix + kept == whole.tokens.shape[1]:
            return whole, whole
        patches = torch.arange(kept, device=image.device)[None]
        return whole, BlockOutput(whole.tokens[:, : prefix + kept], patches)


def _tokens_in_a_step(config: TrainConfig, tuning: Tuning, data: TrainingData, block: int) -> int:
    """How many of the cached block's patches a step takes."""
    assert data.model
    assert data.cache
    tokens = StartingBlock(data.cache, block).tokens
    wanted = config.optimisation.train_tokens
    # Pooling averages neighbours, which a sample does not have.
    if data.model.blocks.can_drop_tokens and tuning.can_drop_tokens and data.backbone.pool == 1:
        usual = max(FEWEST_TOKENS, round(tokens * TOKEN_FRACTION))
        return wanted or (usual if data.dataset.task.can_sample_tokens else tokens)
    if wanted and wanted < tokens:
        raise MpcacheError(
            f"With --tune {config.tune} on {data.path}, the blocks need all {tokens:,} tokens: only a ViT or "
            "EVA-02 without prompts or --pool can take a sample. Leave out --train-tokens."
        )
    return tokens
