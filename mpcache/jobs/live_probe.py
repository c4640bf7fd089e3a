"""`probe` without a cache, or with a tuning, whose features no cache can hold."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from mpcache.backbones.backbone import Backbone
from mpcache.cache.formats import is_cache_path
from mpcache.errors import MpcacheError
from mpcache.figures import HEADLINES
from mpcache.heads import HEADS
from mpcache.heads.head import Head
from mpcache.jobs import live_material
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.estimate import announce_cost
from mpcache.jobs.live_training import LiveTraining
from mpcache.jobs.material import Material
from mpcache.jobs.recording import Model, Trained
from mpcache.jobs.setup import Setup
from mpcache.jobs.warm_start import WarmStart
from mpcache.progress import log, warn
from mpcache.specs import Json, to_json
from mpcache.training.fitting import Fitted, Fitter
from mpcache.training.network import Network, trainable
from mpcache.training.pruning import PruningSearch, Ratios, pruning_of
from mpcache.training.regimen import Augmentation, Overrides
from mpcache.training.rehearsal import rehearse
from mpcache.training.unfinished import Unfinished
from mpcache.tuning.tuned import Tuned, require_supported, tuning_named
from mpcache.tuning.tuning import Start, Tuning

WARM_HEAD_RATE = 1e-4


class Plan(NamedTuple):
    """All that can be refused before any work."""

    model: Model
    tuning: Tuning | None
    warm: WarmStart | None
    ratios: Ratios | None


def probe_live(arguments: Arguments, model: Model, setup: Setup, unfinished: Unfinished) -> Trained:
    plan, augmentation = _plan(arguments, model), arguments.settings(Augmentation)
    source = Path(arguments.get("source"))

    def check(backbone: Backbone) -> None:
        if model.tuning:
            require_supported(model.tuning, backbone)

    if is_cache_path(source):
        material, backbone = live_material.behind_cache(source, arguments.get("root"), setup.ranks, check)
        log.info(
            "--tune %s changes the features with every step, so the cache cannot serve. Training live on the "
            "images in %s.",
            *(model.tuning, material.dataset.root),
        )
    else:
        material, backbone = live_material.from_images(arguments, setup.ranks, check)
    material = replace(setup.narrowed(material), earlier=plan.warm.run if plan.warm else None)
    head = plan.warm.head_for(material) if plan.warm else model.new_head(material, setup.seed)
    if arguments.get("grad_checkpointing"):
        _checkpoint_blocks(backbone)
    if plan.tuning:
        setup = replace(setup, overrides=_with_rates(setup.overrides, plan, head))
    live = LiveTraining(
        material=material,
        backbone=backbone,
        setup=setup,
        augmentation=augmentation,
        unfinished=unfinished,
        force=arguments.get("force"),
    )
    warn(material.warnings())
    return _tune(live, plan, head) if plan.tuning else _on_frozen_backbone(live, model, head)


def _plan(arguments: Arguments, model: Model) -> Plan:
    if not model.tuning:
        return Plan(model, None, None, None)
    if not HEADS[model.head].is_trainable:
        trainable = ", ".join(name for name, kind in HEADS.items() if kind.is_trainable)
        raise MpcacheError(
            f"The {model.head} head takes no gradient steps, so it goes with no tuning. "
            f"These do: {trainable}."
        )
    if model.tuning == "sidetune":
        arguments.refuse(["grad_checkpointing"], "saves nothing with sidetune", "Use --accumulate.")
    warm = WarmStart(Path(arguments.get("init")), model) if arguments.get("init") else None
    tuning = tuning_named(model.tuning, warm.tuning_options if warm else model.tuning_options)
    ratios = Ratios.of(arguments.numbers("prune_tokens"), arguments.numbers("prune_segments"), tuning)
    return Plan(model._replace(tuning_options=to_json(tuning)), tuning, warm, ratios)


def _on_frozen_backbone(live: LiveTraining, model: Model, head: Head) -> Trained:
    described = {"head": model.head, "head_options": head.options, "init_std": model.init_std}
    with live.workshop(head, described, is_frozen=True) as workshop:
        if head.is_solved_with(workshop.regimen.optimiser):
            log.info("The %s head is solved on the plain images, with no augmentation.", model.head)
        result = workshop.fit_head(model.head, head, live.setup.mix)
    return Trained(live.material, model, result, mode="live")


def _tune(live: LiveTraining, plan: Plan, head: Head) -> Trained:
    material, setup, model = live.material, live.setup, plan.model
    assert plan.tuning
    assert model.tuning
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(setup.seed + 1)  # the head has drawn from the seed itself
        tuned = Tuned(live.backbone, plan.tuning, Start.NEUTRAL if plan.warm else Start.FRESH)
    if plan.warm:
        plan.warm.continue_tuning(tuned)
    network = Network(tuned, head).to(setup.device)
    described = {
        **model._replace(head_options=head.options)._asdict(),
        "init": plan.warm.weights_hash if plan.warm else None,
    }
    with live.workshop(head, described, is_frozen=False) as workshop:
        search = PruningSearch(network, plan.ratios, bool(material.items("val"))) if plan.ratios else None
        batch = workshop.regimen.images_in_a_pass(setup.ranks.count)
        cost = rehearse(network, material.samples, batch, workshop.precision, setup.device)
        if not trainable(tuned):
            raise MpcacheError(
                f"--tune {model.tuning}, with these options, trains nothing that the {model.head} head reads."
            )
        announce_cost(workshop, cost, search, setup.ranks.count)
        cached = _cached_head(material, model._replace(head_options=head.options, init_std=None), setup)

        def fit(fitter: Fitter) -> dict[str, Fitted]:
            fitter.announce(f"{model.head} with {model.tuning}")
            if fitter.chosen:
                return {"": search.refit(fitter)} if search else fitter.train({"": network})
            fitted = fitter.train({"": network})[""]
            return {"": search.run(fitter, fitted) if search else fitted}

        result = workshop.fit_and_score(fit)[""]
    more: Json = {"cached": cached, "pruning": search.report if search else pruning_of(result.fitted.model)}
    return Trained(material, model, result, mode="live", more=more)


def _with_rates(overrides: Overrides, plan: Plan, head: Head) -> Overrides:
    """The user's --lr holds for the head too. By default, each has its own."""
    assert plan.tuning
    if overrides.lr or overrides.base_lr:
        return overrides
    head_rate = overrides.head_lr or (WARM_HEAD_RATE if plan.warm else head.learning_rate)
    return replace(overrides, lr=(plan.tuning.learning_rate,), head_lr=head_rate)


def _checkpoint_blocks(backbone: Backbone) -> None:
    try:
        backbone.model.set_grad_checkpointing(True)
    except (AssertionError, AttributeError):
        raise MpcacheError(
            f"timm has no --grad-checkpointing for {backbone.spec.name}. Use --accumulate."
        ) from None


def _cached_head(material: Material, model: Model, setup: Setup) -> Json | None:
    """What the same head reaches on the cache with default settings, to show what tuning buys."""
    has_features = material.cache and not (
        material.cache.layout.summary_only and HEADS[model.head].reads_tokens
    )
    if not (has_features and material.items("val")):
        return None
    head, setup = model.new_head(material, setup.seed), replace(setup, overrides=Overrides(), refit=False)
    result = replace(setup.on_cache(material, [head]), with_test=False).fit_head(model.head, head, setup.mix)
    headline = HEADLINES[material.dataset.task]
    log.info("On the cache, %s has val_%s %.4g.", model.head, headline, result.metrics["val"][headline])
    return {"metrics": result.metrics, "seconds": result.fitted.seconds}
