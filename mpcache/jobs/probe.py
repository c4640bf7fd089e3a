"""Cache or images → run."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from mpcache import files
from mpcache.cache.formats import is_cache_path
from mpcache.errors import MpcacheError, require_choice, require_known_options
from mpcache.files import StrPath
from mpcache.heads import HEADS
from mpcache.heads.building import option_names
from mpcache.heads.head import SolvedHead
from mpcache.jobs.arguments import SOURCE_ARGUMENTS, Arguments, field_names
from mpcache.jobs.backbone_arguments import BACKBONE_ARGUMENTS
from mpcache.jobs.material import Material
from mpcache.jobs.recording import Model, Trained
from mpcache.jobs.setup import Setup
from mpcache.progress import log
from mpcache.ranks import launched_ranks
from mpcache.report import documents
from mpcache.report.standings import Trial
from mpcache.specs import Json
from mpcache.training.recipe import Augmentation, Overrides
from mpcache.training.runs import require_room_for_run
from mpcache.training.unfinished import Unfinished

HEAD_OPTIONS = ("centring", "width", "groups", "layers", "with_summary", "triangle")
TUNING_OPTIONS = (
    *("rank", "depth", "side_backbone", "prompts", "read_out"),
    *("kv_prompts", "kv_strategy", "kv_separate", "kv_place", "kv_init"),
)
NEED_TUNING = (*TUNING_OPTIONS, "prune_tokens", "prune_segments", "init", "head_lr", "grad_checkpointing")


def probe(
    source: StrPath,
    output: StrPath | None = None,
    *,
    head: str = "mp",
    centring: str | None = None,
    width: int | None = None,
    groups: int | None = None,
    layers: int | None = None,
    with_summary: bool | None = None,
    triangle: bool | None = None,
    mix: bool = True,
    tune: str | None = None,
    init: StrPath | None = None,
    rank: int | None = None,
    depth: int | None = None,
    side_backbone: StrPath | None = None,
    prompts: int | None = None,
    read_out: str | None = None,
    kv_prompts: int | None = None,
    kv_strategy: str | None = None,
    kv_separate: bool | None = None,
    kv_place: str | None = None,
    kv_init: str | None = None,
    prune_tokens: float | Sequence[float] | None = None,
    prune_segments: float | Sequence[float] | None = None,
    epochs: int | None = None,
    lr: float | Sequence[float] | None = None,
    head_lr: float | None = None,
    batch_size: int | None = None,
    train_tokens: int | None = None,
    accumulate: int | None = None,
    ema: float | None = None,
    balance: bool = False,
    seed: int = 0,
    crop: str | None = None,
    flip: bool | None = None,
    randaugment: bool | None = None,
    mixup: float | None = None,
    cutmix: float | None = None,
    erasing: float | None = None,
    drop_path: float | None = None,
    grad_checkpointing: bool | None = None,
    backbone: StrPath | None = None,
    weights: StrPath | None = None,
    img_size: int | None = None,
    backbone_args: Json | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bands: Sequence[int] | None = None,
    window: Sequence[float] | None = None,
    pool: int | None = None,
    root: StrPath | None = None,
    task: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    label_separator: str | None = None,
    label_case: str | None = None,
    val_fraction: float | None = None,
    device: str = "auto",
    precision: str = "auto",
    max_memory: float | None = None,
    workers: int | None = None,
    strict: bool = False,
    force: bool = False,
) -> Json:
    """Fit a head on the training split, choosing on validation, and score it.

    It trains live, on the images, if `source` is not a cache or if a tuning changes the backbone.
    """
    arguments, started = Arguments(locals()), time.perf_counter()
    model, source = _model(arguments), Path(source)
    is_cached = is_cache_path(source) and not model.tuning
    _refuse_what_cannot_apply(arguments, source, model)
    path = Path(output) if output else files.named_after(source, f"-{head}-{tune}" if tune else f"-{head}")

    with launched_ranks() as ranks, ExitStack() as lock:
        setup = Setup.of(arguments, ranks)
        if issubclass(HEADS[model.head], SolvedHead) and not model.tuning and setup.overrides != Overrides():
            log.warning(
                "The %s head is solved exactly; epochs, rate, batch size and tokens do not apply.", head
            )
        ranks.on_first(lambda: lock.enter_context(files.sole_writer(path)))
        ranks.on_first(lambda: require_room_for_run(path, force, documents.NAMES))
        unfinished = Unfinished(path, ranks)
        if is_cached:
            trained = _probe_cache(Material.of_cache(source), model, setup)
        else:
            from mpcache.jobs.live_probe import probe_live  # training from a cache needs no timm

            trained = probe_live(arguments, model, setup, unfinished)
        summary = trained.summary(time.perf_counter() - started)
        ranks.on_first(lambda: trained.as_run(summary).save(path, _report(trained, path, setup.seed)))
        unfinished.remove()
    return {
        "run": str(path),
        "report": str(path / documents.PAGE),
        "head": model.head,
        "tuning": model.tuning,
        **summary,
    }


def _model(arguments: Arguments) -> Model:
    head, tuning = arguments.get("head"), arguments.get("tune")
    require_choice("head", head, [*HEADS, "mp+"])
    if head == "mp+":
        if tuning not in (None, "psrp"):
            raise MpcacheError(f"--head mp+ means --head mp --tune psrp. Use --head mp with --tune {tuning}.")
        head, tuning = "mp", "psrp"
    require_known_options(f"--head {head}", arguments.among(HEAD_OPTIONS), option_names(head))
    return Model(head, arguments.among(HEAD_OPTIONS), tuning, arguments.among(TUNING_OPTIONS))


def _refuse_what_cannot_apply(arguments: Arguments, source: Path, model: Model) -> None:
    if not model.tuning:
        arguments.refuse(NEED_TUNING, "needs a tuning. Give --tune NAME, or --head mp+.")
    if model.tuning or not is_cache_path(source):
        arguments.refuse(["train_tokens"], "is for training from a cache; live training uses every token.")
    else:
        live = [*field_names(Augmentation), "root"]
        arguments.refuse(live, "is for live training. Give --tune NAME, or the images in place of the cache.")
    if is_cache_path(source):
        fixed = [*BACKBONE_ARGUMENTS, *SOURCE_ARGUMENTS, "val_fraction"]
        arguments.refuse(
            fixed, f"was fixed when {source} was extracted. To change it, give the images instead."
        )


def _probe_cache(material: Material, model: Model, setup: Setup) -> Trained:
    head = model.new_head(material, setup.seed)
    workshop = setup.on_cache(material, [head])
    for warning in material.warnings():
        log.warning("%s", warning)
    return Trained(material, model, workshop.fit_head(model.head, head, setup.mix))


def _report(trained: Trained, path: Path, seed: int) -> dict[str, bytes]:
    material, model = trained.material, trained.model
    contender = material.contender(model.head, model.tuning, [Trial(seed, str(path), trained.result)])
    row = contender.row()
    results = documents.results_of([row], row, contender, material.report_warnings())
    return documents.documents(results, [contender], contender, trained.more.get("pruning"))
