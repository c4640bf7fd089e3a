"""E²VPT's pruning of visual prompts: score tokens, then segments, rewind, and train again."""

import math
import time
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mpcache.backbones.prompts import SEGMENTS, VisualPrompts
from mpcache.config.training import TuningConfig
from mpcache.errors import DivergedError, MpcacheError
from mpcache.heads.objectives import Objective
from mpcache.runtime.devices import computing_in
from mpcache.runtime.progress import log, progress
from mpcache.specs import Json
from mpcache.training.fitting import Fitter
from mpcache.training.network import Network, clone, parameter_count
from mpcache.training.scoring import Fitted, Split
from mpcache.tuning.prompting import VptDeep
from mpcache.tuning.tuning import Tuning

FEWEST_TOKENS = 1
FEWEST_SEGMENTS = 4


def require_prunable(tuning: Tuning) -> None:
    if not (isinstance(tuning, VptDeep) and tuning.prompts):
        raise MpcacheError(
            "Pruning needs visual prompts: --tune e2vpt, vpt-deep or vpt-shallow, and not --prompts 0."
        )


class PruningSearch:
    """Tries each pruning ratio and keeps the best. Each retraining starts from the untrained `initial`."""

    def __init__(self, initial: Network, config: TuningConfig, has_validation: bool) -> None:
        self.initial = initial
        self.report = Json()
        prompts = find_prompts(initial).length
        # Ratios that round to the same counts are one candidate.
        self.tokens = _counts(config.prune_tokens or (0.0,), prompts, FEWEST_TOKENS)
        self.segments = _counts(config.prune_segments or (0.0,), SEGMENTS, FEWEST_SEGMENTS)
        if self.tokens == self.segments == [0]:
            raise MpcacheError(
                f"These shares round down to none of {prompts} prompts and none of {SEGMENTS} segments. "
                "Give a larger --prune-tokens or --prune-segments."
            )
        self.retrainings = len(self.tokens) * len(self.segments)
        self.scoring_passes = 1
        if any(self.segments):  # they are scored again after each removal of tokens
            self.scoring_passes += sum(count > 0 for count in self.tokens)
        if self.retrainings > 1 and not has_validation:
            raise MpcacheError("There is no validation split to choose by. Give each --prune-* one value.")

    def run(self, fitter: Fitter, first: Fitted) -> Fitted:
        started = time.perf_counter()
        headline = f"val_{fitter.task.headline}"
        masks = self._masks(fitter, first.model)
        seconds = first.seconds + time.perf_counter() - started
        fitter = replace(fitter, chosen=first.choices)

        def metric(fitted: Fitted) -> float | None:
            outputs = fitted.validation_outputs
            return None if outputs is None else fitter.validation_metric(outputs)

        tried = []
        leader = None
        for (tokens, segments), mask in masks.items():
            log.info("Retraining without %d tokens, and %d segments of each of the others.", tokens, segments)
            try:
                fitted = fitter.train(self._rewound(mask), stage=f"retraining-{tokens}-{segments}")
            except DivergedError:
                if leader is None and (tokens, segments) == list(masks)[-1]:
                    raise
                log.warning("This retraining diverged and is dropped.")
                continue
            seconds += fitted.seconds
            fraction = _pruned_fraction(mask)
            merit = metric(fitted)
            tried.append({"tokens": tokens, "segments": segments, "share": fraction, headline: merit})
            rank = (fitter.task.merit(merit or 0), fraction)  # ties go to more pruning
            if leader is None or rank > leader:
                leader = rank
                best = fitted
                self._best_mask = mask
        self.report = {
            **_mask_facts(best.model),
            headline: metric(best),
            f"unpruned_{headline}": metric(first),
            "tried": tried,
        }
        return replace(best, seconds=seconds)

    def refit(self, fitter: Fitter) -> Fitted:
        """Train from the start with the best mask. Call `run` first."""
        stage = f"refit-{self.report['tokens']}-{self.report['segments']}"
        return fitter.train(self._rewound(self._best_mask), stage=stage)

    def _rewound(self, mask: Tensor) -> Network:
        network = clone(self.initial)
        find_prompts(network).prune(mask)
        return network

    def _masks(self, fitter: Fitter, trained: Network) -> dict[tuple[int, int], Tensor]:
        batch = fitter.schedule.images_in_a_pass(fitter.training.ranks.count)
        if fitter.precision != "fp32":  # scores are in float32, which takes twice the memory
            batch = math.ceil(batch / 2)

        def scores(tokens: int, mask: Tensor) -> dict[str, Tensor]:
            """Compute or load the scores. Saving them gives a resumed search exactly the same masks."""
            found = {"tokens": mask.new_zeros(len(mask)), "segments": torch.zeros_like(mask)}
            stage = fitter.checkpointer.stage(f"scores-{tokens}") if fitter.checkpointer else None
            if not (stage and stage.load_into(found) is not None):
                found = importance(trained, mask, fitter.training, fitter.objective, batch)
                if stage:
                    stage.save(found, {})
            return found

        whole = find_prompts(self.initial).mask
        unpruned = scores(0, whole)
        masks = {}
        for tokens in self.tokens:
            kept = whole.index_fill(0, unpruned["tokens"].argsort(stable=True)[:tokens], 0)
            rescored = scores(tokens, kept) if tokens and any(self.segments) else unpruned
            for segments in self.segments:
                lowest = rescored["segments"].argsort(dim=1, stable=True)[:, :segments]
                masks[tokens, segments] = kept.scatter(1, lowest, 0)
        return masks


def importance(
    network: Network, mask: Tensor, split: Split, objective: Objective, batch: int
) -> dict[str, Tensor]:
    """Score each token and segment by the mean absolute gradient of an image's loss for its mask."""
    network = clone(network).eval().requires_grad_(False)
    prompts = find_prompts(network)
    sums = np.zeros((len(mask), 1 + SEGMENTS))
    with progress("Scoring prompts", len(split.ranks.share(len(split)))) as advance:
        for whole in split.in_order():
            for images, targets in whole.parts(math.ceil(len(whole.targets) / batch)):
                factors = mask.new_ones(len(targets), *mask.shape, requires_grad=True)
                prompts.mask = mask * factors
                with computing_in("fp32", split.device):
                    loss = objective.losses(network(images), targets).sum()
                [by_segment] = torch.autograd.grad(loss, factors)
                by_both = torch.cat([by_segment.sum(2, keepdim=True), by_segment], dim=2)
                sums += by_both.abs().sum(0).cpu().numpy()
                advance(len(targets))
    means = mask.new_tensor((np.sum(split.ranks.gather(sums), axis=0) / len(split)).astype(np.float32))
    return {"tokens": means[:, 0], "segments": means[:, 1:]}


def find_prompts(network: Network) -> VisualPrompts:
    return next(module for module in network.modules() if isinstance(module, VisualPrompts))


def describe_pruning(network: Network) -> Json | None:
    """Describe a mask that was inherited from the run that training continued, or return None."""
    masks = [module.mask for module in network.modules() if isinstance(module, VisualPrompts)]
    return _mask_facts(network) | {"tried": []} if masks and not masks[0].all() else None


def _mask_facts(network: Network) -> Json:
    prompts = find_prompts(network)
    mask = prompts.mask
    is_kept = prompts.mask.any(1).bool()
    return {
        "tokens": int((~is_kept).sum()),
        "segments": int((mask[is_kept][0] == 0).sum()),
        "share": _pruned_fraction(mask),
        "parameters_left": parameter_count(network) - prompts.pruned_entries(),
        "mask": mask.int().tolist(),
    }


def _pruned_fraction(mask: Tensor) -> float:
    return 1 - int(mask.count_nonzero()) / mask.numel()


def _counts(ratios: tuple[float, ...], total: int, fewest_kept: int) -> list[int]:
    return sorted({min(math.floor(round(total * ratio, 9)), total - fewest_kept) for ratio in ratios})
