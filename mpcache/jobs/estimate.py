"""How long a live training will take, from the cost of its rehearsal."""

from datetime import timedelta

from mpcache.jobs.workshop import Workshop
from mpcache.progress import log
from mpcache.training.pruning import PruningSearch
from mpcache.training.rehearsal import Cost


def announce_cost(workshop: Workshop, cost: Cost, search: PruningSearch | None, ranks: int) -> None:
    train, val, test = (len(workshop.material.items(split)) / ranks for split in ("train", "val", "test"))
    epochs, rates = workshop.regimen.all_epochs, workshop.regimen.candidates
    one = epochs * train * cost.training + (epochs + 1) * val * cost.scoring
    seconds = rates * one + test * cost.scoring
    if workshop.refit and val:
        seconds += epochs * (train + val) * cost.training
    if search:
        seconds += search.retrainings * one + search.scoring_passes * train * cost.training
        log.info(
            "Pruning adds passes for scores (%d) and whole retrainings (%d).",
            search.scoring_passes,
            search.retrainings,
        )
    log.info(
        "Estimated time: %s, at %.1f images a second.",
        timedelta(seconds=round(seconds)),
        ranks / cost.training,
    )
