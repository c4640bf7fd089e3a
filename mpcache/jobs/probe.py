"""Cache → run."""

import operator
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from mpcache import files
from mpcache.cache.formats import is_cache_path
from mpcache.cache.reader import Cache
from mpcache.data.audit import audit
from mpcache.devices import resolve_device, resolve_precision
from mpcache.errors import MpcacheError, require_at_least, require_choice, require_seed
from mpcache.files import StrPath
from mpcache.heads import HEADS
from mpcache.heads.head import SolvedHead
from mpcache.heads.linear import LinearProbe
from mpcache.heads.mp import MomentProbe
from mpcache.progress import log
from mpcache.ranks import launched_ranks
from mpcache.specs import Json, to_json
from mpcache.training.fitting import fit_solved, fit_trained
from mpcache.training.recipe import Overrides
from mpcache.training.runs import Run, require_room_for_run
from mpcache.training.scoring import score
from mpcache.training.sources import CachedSplit
from mpcache.version import __version__


def probe(
    source: StrPath,
    output: StrPath | None = None,
    *,
    head: str = "mp",
    centring: str | None = None,
    mix: bool = True,
    epochs: int | None = None,
    lr: float | Sequence[float] | None = None,
    batch_size: int | None = None,
    train_tokens: int | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    max_memory: float | None = None,
    force: bool = False,
) -> Json:
    """Fit a head on a cache's training split, choosing on validation, and score it."""
    started = time.perf_counter()
    require_choice("head", head, HEADS)
    require_choice("precision", precision, ("auto", "fp32", "bf16"))
    require_at_least(0, max_memory=max_memory)
    require_seed(seed := operator.index(seed))
    rates = None if lr is None else tuple(map(float, np.atleast_1d(lr)))
    overrides = Overrides(
        epochs=epochs, batch_size=batch_size, learning_rates=rates, train_tokens=train_tokens
    )
    if centring and HEADS[head] is not MomentProbe:
        raise MpcacheError(f"--centring is an option of the mp head, not of {head}.")
    if issubclass(HEADS[head], SolvedHead) and overrides != Overrides():
        log.warning("The %s head is solved exactly; epochs, rate, batch size and tokens do not apply.", head)
    cache = _open_for_training(Path(source), HEADS[head].reads_tokens)
    dataset, layout = cache.catalog.dataset, cache.layout
    classes, warnings = dataset.classes, audit(dataset)
    path = Path(output) if output else files.named_after(cache.path, f"-{head}")
    if "val" not in dataset.split_sizes:
        if rates and len(rates) > 1:
            raise MpcacheError(f"{cache.path} has no validation split to choose a rate on. Give one --lr.")
        warnings.append("There is no validation split, so nothing is tuned.")

    with launched_ranks() as ranks, ExitStack() as lock:
        processor = resolve_device(device, ranks.local_rank)
        # Gradients in float16 would need loss scaling, which a head this small does not repay.
        precision = resolve_precision(precision, processor).replace("fp16", "fp32")
        ranks.on_first(lambda: lock.enter_context(files.sole_writer(path)))
        ranks.on_first(lambda: require_room_for_run(path, force))
        embedded_backbone = cache.store.embedded_weights(cache.catalog)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = HEADS[head](layout.shape, len(classes), **({"centring": centring} if centring else {}))
            linear = (
                LinearProbe(layout.shape, len(classes)) if mix and isinstance(model, MomentProbe) else None
            )
        for warning in warnings:
            log.warning("%s", warning)

        def load(split: str) -> CachedSplit | None:
            items = [item for item in dataset.items if item.split == split]
            if not items:
                return None
            return CachedSplit(
                cache,
                items,
                classes,
                processor,
                ranks,
                with_tokens=model.reads_tokens,
                views=cache.catalog.views.count if split == "train" else 0,
                max_bytes=None if max_memory is None else int(min(max_memory, 1e9) * 1e9),
            )

        training_started = time.perf_counter()
        training, validation = load("train"), load("val")
        assert training is not None
        settings: Json = {
            "cache": str(cache.path),
            "seed": seed,
            "device": str(processor),
            "ranks": ranks.count,
        }
        if isinstance(model, SolvedHead):
            fitted = fit_solved(model, training, validation)
        else:
            recipe = overrides.recipe_for(len(training), layout.shape.tokens, ranks.count)
            settings |= to_json(recipe) | {
                "precision": precision,
                "mix": mix,
                "streamed": training.is_streamed,
            }
            log.info(
                "Training %s on %s images for %d epochs, on %s in %s%s.",
                *(head, f"{len(training):,}", recipe.epochs, processor, precision),
                ", streaming from disk" if training.is_streamed else "",
            )
            fitted = fit_trained(model, linear, training, validation, recipe, seed=seed, precision=precision)
        seconds = {"train": time.perf_counter() - training_started}

        metrics = {"val": fitted.validation_metrics or score(fitted.head, validation)} if validation else {}
        del training, validation  # their memory on the device is the test split's now
        if test := load("test"):
            metrics["test"] = score(fitted.head, test)
        report = {
            "mode": "cached",
            "trainable_parameters": sum(parameter.numel() for parameter in fitted.head.parameters()),
            "metrics": metrics,
            "choices": fitted.choices,
            "warnings": warnings,
            "seconds": seconds | {"total": time.perf_counter() - started},
        }
        history = [{"epoch": epoch, "loss": loss} for epoch, loss in enumerate(fitted.losses, 1)]
        versions = {"mpcache": __version__, "torch": str(torch.__version__)}
        run = Run(
            backbone=layout.backbone,
            shape=layout.shape,
            classes=classes,
            head=head,
            head_options=fitted.head.options,
            training=report | {"settings": settings, "history": history, "versions": versions},
            weights={
                name: values.cpu().contiguous().numpy() for name, values in fitted.head.state_dict().items()
            },
            samples=cache.catalog.samples,
            embedded_backbone=embedded_backbone,
        )
        ranks.on_first(lambda: run.save(path))
    return {"run": str(path), "head": head, **report}


def _open_for_training(path: Path, needs_tokens: bool) -> Cache:
    if path.exists() and not is_cache_path(path):
        raise MpcacheError(f"{path} is not a cache (.zarr, .h5). Make one first: mpcache extract {path}")
    cache = Cache(path)
    if needs_tokens:
        cache.require_tokens()
    trained = {item.label for item in cache.catalog.dataset.items if item.split == "train"}
    if len(trained) < 2:
        raise MpcacheError(
            f"Training needs two classes or more, and the training split of {path} has {len(trained)}. "
            "Check the layout of the source, and extract again."
        )
    return cache
