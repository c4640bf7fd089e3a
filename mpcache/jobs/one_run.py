"""One source, one seed → one run."""

import time
from pathlib import Path

from mpcache import files
from mpcache.cache.formats import is_cache_path
from mpcache.devices import resolve_precision
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.backbone_arguments import FIXED_BY_EXTRACT
from mpcache.jobs.following import setting_types
from mpcache.jobs.material import Material
from mpcache.jobs.recording import Model, Trained
from mpcache.jobs.setup import Setup
from mpcache.jobs.stamps import stamp, weights_stamp
from mpcache.progress import warn
from mpcache.ranks import Ranks
from mpcache.report import documents
from mpcache.report.standings import Trial
from mpcache.specs import DEFAULT_BACKBONE, Json
from mpcache.training.runs import require_room_for_run
from mpcache.training.unfinished import Unfinished

# A run records the model, the rates and the seed that these came to.
RESOLVED_AWAY = ("head", "tune", "base_lr", "seeds")


def probe_once(arguments: Arguments, model: Model, path: Path, ranks: Ranks, marks: Json) -> Json:
    """`marks` are added to the run's settings."""
    started, setup = time.perf_counter(), Setup.of(arguments, ranks)
    ranks.on_first(lambda: require_room_for_run(path, arguments.get("force"), documents.NAMES))
    unfinished, source = Unfinished(path, ranks), Path(arguments.get("source"))
    if not is_cache_path(source):
        marks = marks | {"backbone": arguments.get("backbone", DEFAULT_BACKBONE)}
    if arguments.get("cache_dir"):  # the head may train in another precision than the one that made its cache
        marks = marks | {"precision": resolve_precision(setup.precision, setup.device)}
        source = _extracted(arguments, marks["precision"])
    if is_cache_path(source) and not model.tuning:
        trained = _probe_cache(setup.narrowed(Material.of_cache(source)), model, setup)
    else:
        from mpcache.jobs.live_probe import probe_live  # training from a cache needs no timm

        trained = probe_live(arguments, model, setup, unfinished)
    warn(trained.training_warnings())
    summary = trained.summary(time.perf_counter() - started)
    summary["warnings"] = arguments.notices + summary["warnings"]
    asked = arguments.among(name for name in setting_types() if name not in RESOLVED_AWAY)
    run = trained.as_run(summary, asked, marks)

    def save() -> None:
        report = _report(trained, path, setup.seed)
        require_room_for_run(path, arguments.get("force"), documents.NAMES)  # files may have come meanwhile
        run.save(path, report)

    ranks.on_first(save)
    unfinished.remove()
    return summary | {"skipped": [skip._asdict() for skip in trained.material.dataset.skipped]}


def _extracted(arguments: Arguments, precision: str) -> Path:
    """The cache's name tells apart all that `extract` would refuse to mix, so that others are kept."""
    from mpcache.jobs.extract import extract

    source, options = Path(arguments.get("source")), arguments.among([*FIXED_BY_EXTRACT, "root"])
    options["precision"] = precision
    mark = stamp(str(source.resolve()), options, weights_stamp(arguments))
    cache = Path(arguments.get("cache_dir")) / files.named_after(source, f"-{mark[:8]}.zarr")
    extract(source, cache, **options, **arguments.among(("device", "workers", "strict")))
    return cache


def _probe_cache(material: Material, model: Model, setup: Setup) -> Trained:
    head = model.new_head(material, setup.seed)
    workshop = setup.on_cache(material, [head])
    warn(material.warnings())
    return Trained(material, model, workshop.fit_head(model.head, head, setup.mix))


def _report(trained: Trained, path: Path, seed: int) -> dict[str, bytes]:
    material, model = trained.material, trained.model
    contender = material.contender(model.head, model.tuning, [Trial(seed, str(path), trained.result)])
    row = contender.row()
    results = documents.results_of(
        [row], row, contender, material.report_warnings() + trained.training_warnings()
    )
    return documents.documents(results, [contender], contender, trained.more.get("pruning"))
