"""Which of `probe`'s arguments go together. A flag that cannot apply is an error; a recipe's is left out."""

from pathlib import Path

from mpcache.cache.formats import is_cache_path
from mpcache.errors import require_choice, require_known_options
from mpcache.heads import HEADS
from mpcache.heads.building import option_names
from mpcache.jobs.arguments import Arguments, field_names
from mpcache.jobs.backbone_arguments import FIXED_BY_EXTRACT
from mpcache.jobs.following import head_and_tuning
from mpcache.jobs.recording import Model
from mpcache.progress import log
from mpcache.training.regimen import Augmentation, Overrides

HEAD_OPTIONS = ("centring", "width", "groups", "layers", "with_summary", "triangle", "batch_norm")
TUNING_OPTIONS = (
    *("rank", "depth", "side_backbone", "prompts", "read_out"),
    *("kv_prompts", "kv_strategy", "kv_separate", "kv_place", "kv_init"),
)
NEED_TUNING = (*TUNING_OPTIONS, "prune_tokens", "prune_segments", "init", "head_lr", "grad_checkpointing")


def settle(arguments: Arguments) -> Model:
    """The model that is asked for. Afterwards, `arguments` holds only what applies to it."""
    require_choice("head", arguments.get("head", "mp"), [*HEADS, "mp+"])
    head, tuning = head_and_tuning(arguments.among(("head", "tune")))
    _settle_options(arguments, f"--head {head}", HEAD_OPTIONS, option_names(head))
    if tuning:
        from mpcache.tuning import TUNINGS  # training from a cache needs no timm

        require_choice("tuning", tuning, TUNINGS)
        _settle_options(arguments, f"--tune {tuning}", TUNING_OPTIONS, field_names(TUNINGS[tuning]))
        arguments.refuse(["cache_dir"], "is for a frozen backbone", "A tuning trains live.")
    else:
        arguments.refuse(NEED_TUNING, "needs a tuning", "Give --tune NAME, or --head mp+.")
        _settle_solved(arguments, head)
    _settle_source(arguments, is_tuned=bool(tuning))
    if arguments.get("mix") and (head != "mp" or tuning or arguments.get("batch_norm")):
        arguments.refuse(["mix"], "is for mp on a frozen backbone, with no --batch-norm", "Leave it out.")
    if arguments.get("init"):
        arguments.refuse(["init_std"], "is for a new head", "--init continues from a trained one.")
    if arguments.get("shots") and arguments.get("refit"):
        arguments.refuse(["refit"], "would train on more than the --shots", "Leave one of them out.")
    if arguments.get("optimiser") in ("sgd", "lars"):
        arguments.refuse(["betas"], "is for AdamW", "SGD and LARS have a momentum of 0.9.")
    options = arguments.among(HEAD_OPTIONS), arguments.among(TUNING_OPTIONS)
    return Model(head, options[0], tuning, options[1], arguments.get("init_std"))


def _settle_options(arguments: Arguments, owner: str, every: tuple[str, ...], own: list[str]) -> None:
    arguments.leave_out([name for name in every if name not in own], f"is no option of {owner}")
    require_known_options(owner, arguments.among(every), own)


def _settle_solved(arguments: Arguments, head: str) -> None:
    if not HEADS[head].is_solved_with(arguments.get("optimiser")):
        return
    reason = f"is for gradient steps, and {head} is solved exactly"
    arguments.leave_out([*field_names(Overrides), "init_std"], reason)
    if arguments.get("batch_norm"):
        arguments.refuse(["batch_norm"], reason, "Give --optimiser.")
    if given := arguments.among([*field_names(Overrides), "init_std"]):
        log.warning("The %s head is solved exactly, so these do not apply: %s.", head, ", ".join(given))


def _settle_source(arguments: Arguments, is_tuned: bool) -> None:
    source = Path(arguments.get("source"))
    if is_cache_path(source):
        remedy = "To change it, give the images instead."
        arguments.refuse([*FIXED_BY_EXTRACT, "cache_dir"], f"was fixed when {source} was extracted", remedy)
    if is_tuned or not (is_cache_path(source) or arguments.get("cache_dir")):
        arguments.refuse(["train_tokens"], "is for training from a cache", "Live training uses every token.")
    else:
        live = field_names(Augmentation) + ["root"] * is_cache_path(source)
        arguments.refuse(live, "is for live training", "Give --tune NAME, or the images without a cache.")
