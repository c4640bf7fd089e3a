"""The settings of one training. To add one, add a field here and a key to `ProbeKeywords`."""

from dataclasses import dataclass, field
from pathlib import Path

from mpcache.config.inputs import CENTRINGS, PRECISIONS
from mpcache.config.setting import Config, setting
from mpcache.errors import MAX_SEED, MpcacheError, flag

CACHED = "cached"
LIVE = "live"
LARGEST_LR = 1e30  # float32 still holds this after it is scaled by a batch size
MAX_SIZE = 4096  # of a rank or a number of prompts
PRECISION_HELP = "The number type to compute in. auto takes a 16-bit type where the hardware is fast at it."
Numbers = tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class HeadOptions(Config):
    """Each goes to the heads that take an argument of that name. None leaves the head's own default."""

    section = "Options of some heads"

    centring: str | None = setting(
        None, "How mp and mhc3 centre their moments. The paper has scalar.", usual="tokens", choices=CENTRINGS
    )
    width: int | None = setting(
        None, "The width that tokens are projected to.", usual="mp 512, ridge 256, others 64"
    )
    groups: int | None = setting(
        None, "The number of groups that mp and mhc3 split that width into.", usual="4"
    )
    layers: int | None = setting(None, "The number of layers of mlp.", usual="3")
    with_summary: bool | None = setting(
        None, "Give gap, gcp, bcnn or isqrt-cov a second classifier, on the summary."
    )
    triangle: bool | None = setting(
        None, "Let gcp, bcnn or isqrt-cov read only the upper triangle of its matrix."
    )
    batch_norm: bool | None = setting(None, "Standardise the summary before the classifier of linear or mp.")


@dataclass(frozen=True, kw_only=True)
class TuningOptions(Config):
    """Each goes to the tunings that have a field of that name. None leaves the tuning's own default."""

    section = "Options of some tunings"

    rank: int | None = setting(
        None,
        "The width of the added bottlenecks.",
        usual="psrp and adaptformer 16, lora 8, adapter width / 8",
        limits=(1, MAX_SIZE),
    )
    depth: int | None = setting(
        None, "How many of the last blocks partial trains.", usual="1", limits=(1, MAX_SIZE)
    )
    side_backbone: str | None = setting(
        None, "The timm model that sidetune trains.", usual="resnet18.a1_in1k"
    )
    prompts: int | None = setting(
        None, "The number of visual prompts.", usual="10; vpt-shallow 50", limits=(0, MAX_SIZE)
    )
    read_out: str | None = setting(
        None,
        "How a prompted ViT forms its summary: as it did before, or as MAE does.",
        usual="own",
        choices=("own", "mae"),
    )
    kv_prompts: int | None = setting(
        None, "The number of key-value prompts of e2vpt.", usual="5", limits=(0, MAX_SIZE)
    )
    kv_strategy: str | None = setting(
        None, "How those prompts enter the attention.", usual="D", choices=("A", "B", "C", "D")
    )
    kv_separate: bool | None = setting(None, "Give the values other prompts than the keys.")
    kv_place: str | None = setting(
        None,
        "Whether those prompts come before or after the tokens.",
        usual="before",
        choices=("before", "after"),
    )
    kv_init: str | None = setting(
        None, "How those prompts are initialised.", usual="he", choices=("he", "normal")
    )


@dataclass(frozen=True, kw_only=True)
class TuningConfig(Config):
    """These apply only if the backbone is tuned."""

    section = "Tuning the backbone"

    from_block: int | None = setting(
        None,
        "Tune only the blocks after this one. If the cache has its output, no image is read.",
        at_least=1,
    )
    init: Path | None = setting(None, "Continue from the head and the tuning of this run.", metavar="RUN")
    prune_tokens: Numbers | None = setting(
        None, "Prune this share of the visual prompts, and retrain. Of several shares, the best is kept."
    )
    prune_segments: Numbers | None = setting(
        None, "Also prune this share of the segments of each prompt that is left."
    )
    grad_checkpointing: bool = setting(False, "Recompute activations in the backward pass, to save memory.")
    options: TuningOptions = field(default_factory=TuningOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        fractions = (*(self.prune_tokens or ()), *(self.prune_segments or ()))
        if not all(0 <= fraction < 1 for fraction in fractions):
            raise MpcacheError(
                "--prune-tokens and --prune-segments take shares from 0 to below 1, such as 0.2,0.5."
            )

    @property
    def prunes(self) -> bool:
        return self.prune_tokens is not None or self.prune_segments is not None


@dataclass(frozen=True, kw_only=True)
class OptimisationConfig(Config):
    """These apply only to gradient steps. `Schedule` fills in the defaults that depend on the data."""

    section = "Gradient steps"

    epochs: int | None = setting(
        None,
        "Passes over the training images.",
        usual="8 (6 with --from-block), or more for a small dataset",
        limits=(0, 1_000_000),
    )
    lr: Numbers | None = setting(
        None,
        "The learning rate. Of several, the best on validation is kept.",
        usual="the head's or the tuning's own",
    )
    base_lr: Numbers | None = setting(
        None, "The learning rate for a batch of 256, which is scaled to the actual batch."
    )
    head_lr: float | None = setting(
        None, "A separate learning rate for the head of a tuned backbone.", usual="--lr if given"
    )
    batch_size: int | None = setting(
        None, "Images in one step, over all GPUs.", usual="32, or more for a large dataset", at_least=1
    )
    train_tokens: int | None = setting(
        None,
        "How many of an image's cached tokens each step samples.",
        usual="1/12, but at least 24 and at most 96; with --from-block, 1/4",
        at_least=2,
    )
    accumulate: int = setting(1, "Take each batch in N passes, to save memory.", at_least=1)
    ema: float = setting(
        0.0,
        "Keep a moving average of the weights, with a decay such as 0.999.",
        is_fraction=True,
        metavar="DECAY",
    )
    optimiser: str | None = setting(
        None,
        "The optimiser. Naming one makes the linear head take gradient steps too.",
        usual="adamw",
        choices=("adamw", "sgd", "lars"),
    )
    weight_decay: Numbers = setting((0.05,), "The weight decay of matrices. Of several, the best is kept.")
    # Short memories suit a training of a few hundred steps.
    betas: Numbers = setting((0.8, 0.95), "The two decay rates of AdamW's averages.", metavar="A,B")
    label_smoothing: float = setting(
        0.1, "Share of each label that is spread over all classes.", is_fraction=True
    )
    schedule: str = setting(
        "step", "Whether the learning rate changes every step or every epoch.", choices=("step", "epoch")
    )
    warmup: float = setting(
        0.1, "Share of the epochs in which the learning rate rises. A cosine follows.", is_fraction=True
    )
    cooldown: float = setting(
        0.0, "Further epochs at a rate of 1e-8, as a share of --epochs.", is_fraction=True
    )
    choose_by: str = setting(
        "loss", "The validation figure that chooses among rates and decays.", choices=("loss", "accuracy")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        head_lrs = None if self.head_lr is None else (self.head_lr,)
        for name, lrs in {"lr": self.lr, "base_lr": self.base_lr, "head_lr": head_lrs}.items():
            if lrs is not None and not (lrs and all(0 < lr <= LARGEST_LR for lr in lrs)):
                raise MpcacheError(f"{flag(name)} takes positive numbers up to {LARGEST_LR:g}, such as 1e-3.")
        if self.lr and self.base_lr:
            raise MpcacheError("--lr and --base-lr both set the learning rate. Give one of them.")
        if not (self.weight_decay and all(0 <= decay <= LARGEST_LR for decay in self.weight_decay)):
            raise MpcacheError(f"--weight-decay takes numbers from 0 to {LARGEST_LR:g}, such as 0,1e-4.")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise MpcacheError("--betas takes two numbers from 0 to below 1, such as 0.9,0.999.")


@dataclass(frozen=True, kw_only=True)
class AugmentationConfig(Config):
    """These apply only to live training."""

    section = "Augmentation, in live training"

    crop: str = setting(
        "mild",
        "Random crops that keep at least half the area (mild) or 8% of it (paper).",
        choices=("mild", "paper", "none"),
    )
    flip: bool = setting(
        False, "Mirror half of the images. Give this only if no label depends on left and right."
    )
    randaugment: bool = setting(False, "Apply RandAugment of magnitude 9.")
    mixup: float = setting(0.0, "Blend pairs of images, with a strength such as 0.8.", metavar="ALPHA")
    cutmix: float = setting(
        0.0, "Paste part of one image into another, with a strength such as 1.", metavar="ALPHA"
    )
    erasing: float = setting(
        0.0, "The chance of erasing part of an image, such as 0.25.", limits=(0, 1), metavar="P"
    )
    drop_path: float = setting(
        0.0,
        "The chance of skipping a branch of the last block, and less in earlier ones.",
        is_fraction=True,
        metavar="P",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(alpha == 0 or 1e-6 <= alpha <= 1e6 for alpha in (self.mixup, self.cutmix)):
            raise MpcacheError("--mixup and --cutmix take 0, or a number from 1e-6 to 1e6, such as 0.8.")

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Config):
    section = "What is trained"

    mode: str = CACHED  # or LIVE, on the images; `training_mode` decides this
    reads_text: bool = False  # `probe_config` finds this out from the source
    head: str = setting(
        "mp",
        "The classifier: mp (Moment Probing), linear, ridge, knn, attentive, mlp, mhc3, gap, gcp, bcnn or "
        "isqrt-cov. mp+ is mp with --tune psrp.",
    )
    tune: str | None = setting(
        None,
        "Also tune the backbone, with psrp, lora, ssf, adaptformer, adapter, vpt-shallow, vpt-deep, e2vpt, "
        "bias, partial, sidetune or full. Text also has prompt-tuning and p-tuning-v2.",
    )
    blocks: tuple[int, ...] | None = setting(
        None,
        "The cached blocks whose output the head reads, together.",
        usual="the cached one that is best on validation",
    )
    balance: bool | None = setting(
        None,
        "Let rare classes count as much as common ones. --no-balance gives the plain probabilities.",
        usual="halfway",
    )
    seed: int = setting(0, "The same seed gives the same run.", limits=(0, MAX_SEED))
    samples: bool = setting(True, "Show thumbnails of your images, or quote your texts, in the report.")
    mix: bool = setting(True, "Mix a linear probe into mp, in the share that scores best on validation.")
    init_std: float | None = setting(
        None, "Start the head's linear layers at random, with this deviation.", is_fraction=True
    )
    refit: bool | None = setting(
        None,
        "After all choices are made, train again on the training and validation images.",
        usual="for a head on a cache, if mpcache has held out whole subjects",
    )
    precision: str = setting("auto", PRECISION_HELP, choices=PRECISIONS)
    optimisation: OptimisationConfig = field(default_factory=OptimisationConfig)
    head_options: HeadOptions = field(default_factory=HeadOptions)
    tuning: TuningConfig = field(default_factory=TuningConfig)
    augmentation: AugmentationConfig = field(default_factory=AugmentationConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimisation.epochs == 0 and not self.tuning.init:
            raise MpcacheError("--epochs must be at least 1, unless --init continues from a trained run.")
        if self.blocks == ():
            raise MpcacheError("--blocks takes one block or more, such as 4,8.")

    @property
    def runs_backbone(self) -> bool:
        """Whether each step runs at least part of the backbone, which makes epochs slow."""
        return self.mode == LIVE or self.tune is not None

    @property
    def cached_block(self) -> int | None:
        """The block whose cached output a tuning starts from."""
        return self.tuning.from_block if self.mode == CACHED else None
