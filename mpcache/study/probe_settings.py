"""From `probe`'s arguments to its config, keeping only the settings that apply to what is trained.

A flag that cannot apply is an error. A recipe's setting that cannot apply is left out, with a warning.
"""

from collections.abc import Iterable
from dataclasses import fields

from mpcache.cache.reader import store_at
from mpcache.config.inputs import FIXED_BY_EXTRACT, BackboneConfig
from mpcache.config.jobs import ProbeConfig, head_and_tuning, training_mode
from mpcache.config.recipes import apply_recipe, has_lr_of_another_model
from mpcache.config.training import (
    LIVE,
    AugmentationConfig,
    HeadOptions,
    OptimisationConfig,
    TuningConfig,
    TuningOptions,
)
from mpcache.data.sources import Source
from mpcache.errors import MpcacheError, flag, require_choice, require_known_options
from mpcache.heads import HEADS
from mpcache.heads.building import option_names
from mpcache.runtime.progress import log
from mpcache.specs import DEFAULT_TEXT_BACKBONE, Json

PLAIN_IMAGES = {"crop": "none", "flip": False}
TEXT_DEFAULTS = {"reads_text": True, "head": "linear", "backbone": DEFAULT_TEXT_BACKBONE}
ONLY_FOR_IMAGES = [
    *(name for name in BackboneConfig.settings() if name != "backbone"),
    *AugmentationConfig.settings(),
    *("root", "path_column", "class_depth", "cache_dir", "blocks", "from_block", "grad_checkpointing"),
]


def probe_config(source: Source, given: Json) -> ProbeConfig:
    given = given | {"is_cache": source.is_cache}
    settings = _Settings(given)
    if source.is_text:
        settings = _Settings(given, TEXT_DEFAULTS)
        _check_text(settings)
    else:
        settings.refuse(["max_length"], "is for text", "Name a table's column of texts with --text-column.")
    require_choice("head", settings.values.get("head", "mp"), [*HEADS, "mp+"])
    head, tuning = head_and_tuning(settings.values)
    settings.keep_known_options(f"--head {head}", HeadOptions.settings(), option_names(head))
    if tuning:
        _check_tuning(settings, head, tuning)
    else:
        for_tunings = [*TuningConfig.settings(), "head_lr"]
        settings.refuse(for_tunings, "needs a tuning", "Give --tune NAME, or --head mp+.")
        _check_solved_head(settings, head)
    _check_source(settings, source)

    values = settings.values
    if values.get("mix") and (not HEADS[head].can_mix_in_linear or tuning or values.get("batch_norm")):
        settings.refuse(["mix"], "is for mp on a frozen backbone, with no --batch-norm", "Leave it out.")
    if values.get("init"):
        settings.refuse(["init_std"], "is for a new head", "--init continues from a trained one.")
    if values.get("shots") and values.get("refit"):
        settings.refuse(["refit"], "would train on more than the --shots", "Leave one of them out.")
    if values.get("shots"):
        values["refit"] = False
    if values.get("optimiser") in ("sgd", "lars"):
        settings.refuse(["betas"], "is for AdamW", "SGD and LARS have a momentum of 0.9.")
    if "lr" in settings.of_recipe and "lr" in values and has_lr_of_another_model(values):
        settings.notify(
            f"The learning rate {values['lr']} comes from the run {values['recipe']}, which has another head "
            "or tuning. It may not suit this one: give --lr, or leave out --recipe for the default."
        )
    return ProbeConfig.of(values, settings.notices)


def settings_for(head: str, settings: Json) -> Json:
    """Those of a comparison's settings that apply to this head on a frozen backbone."""
    unused = {"from_block", *(OptimisationConfig.settings() if HEADS[head].is_solved_with(None) else ())}
    return {name: value for name, value in settings.items() if name not in unused} | {"head": head}


def is_head_or_tuning(name: str) -> bool:
    if name in HEADS:
        return True
    from mpcache.tuning import TUNINGS  # training from a cache does without timm

    return name in TUNINGS


class _Settings:
    """The user's arguments over their recipe's settings."""

    def __init__(self, given: Json, defaults: Json | None = None) -> None:
        self.values = (defaults or {}) | apply_recipe(given, is_head_or_tuning)
        self.of_recipe = self.values.keys() - given.keys()
        self.notices: list[str] = []

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.values]

    def notify(self, notice: str) -> None:
        self.notices.append(notice)
        log.warning("%s", notice)

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        """Drop those of the names that only the recipe has set."""
        if dropped := [name for name in self.among(names) if name in self.of_recipe]:
            self.notify(f"Left out of the recipe, since each {reason}: {', '.join(dropped)}.")
            for name in dropped:
                del self.values[name]

    def refuse(self, names: list[str], reason: str, remedy: str) -> None:
        self.leave_out(names, reason)
        if refused := self.among(names):
            name = refused[0]
            spelling = flag(f"no_{name}" if self.values[name] is False else name)
            raise MpcacheError(f"{spelling} {reason}. {remedy}")

    def keep_known_options(self, owner: str, every: Iterable[str], known: list[str]) -> None:
        self.leave_out([name for name in every if name not in known], f"is no option of {owner}")
        require_known_options(owner, self.among(every), known)


def _check_text(settings: _Settings) -> None:
    from mpcache.tuning import TUNINGS  # training from a cache does without timm

    settings.refuse(ONLY_FOR_IMAGES, "is for images", "Leave it out for text.")
    head, tuning = head_and_tuning(settings.values)
    if head in HEADS and HEADS[head].reads_tokens:
        able = ", ".join(name for name, kind in HEADS.items() if not kind.reads_tokens)
        raise MpcacheError(
            f"The {head} head pools all tokens and takes no mask, so padding would change a text's result. "
            f"Text takes the heads that read only [CLS]: {able}."
        )
    if tuning in TUNINGS and not TUNINGS[tuning].takes_text:
        able = ", ".join(name for name, kind in TUNINGS.items() if kind.takes_text)
        raise MpcacheError(f"--tune {tuning} is for images. Text takes: {able}.")
    if settings.values.get("kv_strategy") in ("B", "C"):
        raise MpcacheError(
            "--kv-strategy B and C fix the number of tokens, and texts vary in length. Use A or D."
        )


def _check_tuning(settings: _Settings, head: str, tuning: str) -> None:
    from mpcache.tuning import TUNINGS  # training from a cache does without timm

    require_choice("tuning", tuning, TUNINGS)
    options = [field.name for field in fields(TUNINGS[tuning])]
    settings.keep_known_options(f"--tune {tuning}", TuningOptions.settings(), options)
    settings.refuse(["blocks"], "is for a frozen backbone", "To tune the last blocks, give --from-block.")
    if "from_block" not in settings.values:
        remedy = "Without --from-block, a tuning trains live."
        settings.refuse(["cache_dir"], "is for a frozen backbone", remedy)
    if tuning == "sidetune":
        settings.refuse(["grad_checkpointing"], "saves nothing with sidetune", "Use --accumulate.")
    if not HEADS[head].is_trainable:
        trainable = ", ".join(name for name, kind in HEADS.items() if kind.is_trainable)
        raise MpcacheError(
            f"The {head} head takes no gradient steps, so it goes with no tuning. These do: {trainable}."
        )


def _check_solved_head(settings: _Settings, head: str) -> None:
    if not HEADS[head].is_solved_with(settings.values.get("optimiser")):
        return
    reason = f"is for gradient steps, and {head} is solved exactly"
    for_steps = [*OptimisationConfig.settings(), "init_std"]
    settings.leave_out(for_steps, reason)
    if settings.values.get("batch_norm"):
        settings.refuse(["batch_norm"], reason, "Give --optimiser.")
    if given := settings.among(for_steps):
        log.warning("The %s head is solved exactly, so these do not apply: %s.", head, ", ".join(given))
        for name in given:
            del settings.values[name]


def _check_source(settings: _Settings, source: Source) -> None:
    values = settings.values
    for_live = list(AugmentationConfig.settings())
    if source.is_cache:
        remedy = "To change it, give the images instead."
        settings.refuse([*FIXED_BY_EXTRACT, "cache_dir"], f"was fixed when {source} was extracted", remedy)
        for_live.append("root")
        block = values.get("from_block")
        layout = store_at(source.path).read_catalog().layout if block else None
        if layout and layout.is_compact:
            raise MpcacheError(
                f"{source} is compact, so only heads can read its blocks. Leave out --from-block, give the "
                "images instead, or extract with --dtype float16."
            )
        if layout and block not in layout.block_numbers:
            values["mode"] = LIVE
            if values.pop("train_tokens", None):
                settings.notify(f"--train-tokens does not apply, since block {block} is not cached.")
    if training_mode(values) == LIVE:
        settings.refuse(["train_tokens"], "is for training from a cache", "Live training uses every token.")
        settings.refuse(["blocks"], "is for training from a cache", "Give --cache-dir, or a cache.")
    elif "from_block" in values:
        for name, plain in PLAIN_IMAGES.items():  # a cached block has them so already
            if values.get(name) == plain:
                del values[name]
        remedy = "Give the images, or use `mpcache extract --views`."
        settings.refuse(for_live, "is for live training", remedy)
    else:
        settings.refuse(for_live, "is for live training", "Give --tune NAME, or the images without a cache.")
