"""The options that shape a training, in the sections of the help."""

import click

from mpcache.choices import (
    CENTRINGS,
    CRITERIA,
    CROPS,
    KV_INITS,
    KV_PLACES,
    KV_STRATEGIES,
    OPTIMISERS,
    READ_OUTS,
    SCHEDULES,
)
from mpcache.cli.options import Numbers, switch, together
from mpcache.cli.sections import section

head = section(
    "Head",
    click.option(
        "--head",
        metavar="NAME",
        help="mp, mp+ (mp with --tune psrp), linear, attentive, knn, ridge, mlp, mhc3, gap, gcp, bcnn or "
        "isqrt-cov.  [default: mp]",
    ),
    click.option(
        "--centring",
        type=click.Choice(CENTRINGS),
        help="How mp and mhc3 centre their moments; scalar is the paper's.  [default: tokens]",
    ),
    click.option(
        "--width", type=int, help="Of the tokens' projection.  [default: mp 512, gcp and its kin 64]"
    ),
    click.option("--groups", type=int, help="Into which mp and mhc3 split that width.  [default: 4]"),
    click.option("--layers", type=int, help="Of mlp.  [default: 3]"),
    switch(
        "--with-summary/--no-with-summary",
        "Give gap, gcp, bcnn or isqrt-cov a second classifier, on the summary.",
    ),
    switch(
        "--triangle/--no-triangle", "Let gcp, bcnn or isqrt-cov read only the upper triangle of its matrix."
    ),
    switch("--batch-norm/--no-batch-norm", "Standardise the summary before the classifier of linear or mp."),
    click.option("--init-std", type=float, metavar="X", help="Draw linear layers with this deviation."),
    switch("--mix/--no-mix", "Mix a linear probe into mp as validation advises.  [default: mix]"),
)

tuning = section(
    "Tuning the backbone",
    click.option(
        "--tune",
        metavar="NAME",
        help="psrp, ssf, lora, adaptformer, adapter, vpt-shallow, vpt-deep, e2vpt, bias, partial, "
        "sidetune or full.",
    ),
    click.option("--init", metavar="RUN", help="Continue from this run."),
    click.option("--rank", type=int, help="[default: psrp and adaptformer 16, lora 8, adapter width / 8]"),
    click.option("--depth", type=int, help="The last blocks that partial trains.  [default: 1]"),
    click.option(
        "--side-backbone", metavar="NAME", help="Of sidetune: a timm name.  [default: resnet18.a1_in1k]"
    ),
    click.option("--prompts", type=int, metavar="M", help="Visual prompts.  [default: 10; vpt-shallow 50]"),
    click.option(
        "--read-out", type=click.Choice(READ_OUTS), help="A prompted ViT's summary.  [default: own]"
    ),
    click.option("--kv-prompts", type=int, metavar="M", help="Key-value prompts of e2vpt.  [default: 5]"),
    click.option(
        "--kv-strategy",
        type=click.Choice(KV_STRATEGIES, case_sensitive=False),
        metavar="A|B|C|D",
        help="How they enter the attention.  [default: D]",
    ),
    switch("--kv-separate/--no-kv-separate", "Values get other prompts than keys."),
    click.option("--kv-place", type=click.Choice(KV_PLACES), help="[default: before]"),
    click.option("--kv-init", type=click.Choice(KV_INITS), help="[default: he]"),
    click.option(
        "--prune-tokens",
        type=Numbers(float),
        metavar="A[,B...]",
        help="Prune this share of the visual prompts, and retrain. Of several, the best is kept.",
    ),
    click.option(
        "--prune-segments",
        type=Numbers(float),
        metavar="A[,B...]",
        help="The same, within each prompt that is left.",
    ),
    click.option("--head-lr", type=float, metavar="X", help="The head's own rate.  [default: --lr if given]"),
    switch("--grad-checkpointing/--no-grad-checkpointing", "Recompute activations, to save memory."),
)

schedule = together(
    click.option("--epochs", type=int, help="[default: by the number of images]"),
    click.option("--lr", type=Numbers(float), metavar="X[,Y...]", help="Of several, the best is kept."),
    click.option("--batch-size", type=int, help="Over all ranks.  [default: by the number of images]"),
    click.option(
        "--train-tokens", type=int, metavar="N", help="Cached tokens drawn from each image in a step."
    ),
    switch("--balance/--no-balance", "Let rare classes count as much as common ones."),
    click.option("--seed", type=int, help="The same seed gives the same run.  [default: 0]"),
)

training = section(
    "Training",
    schedule,
    click.option("--accumulate", type=int, metavar="K", help="Take each batch in K passes, to save memory."),
    click.option("--ema", type=float, metavar="DECAY", help="Keep an average of the weights, such as 0.999."),
    click.option("--optimiser", type=click.Choice(OPTIMISERS), help="[default: adamw]"),
    click.option("--base-lr", type=Numbers(float), metavar="X[,Y...]", help="As --lr, for a batch of 256."),
    click.option("--weight-decay", type=Numbers(float), metavar="X[,Y...]", help="[default: 0.05]"),
    click.option("--betas", type=Numbers(float), metavar="A,B", help="Of AdamW.  [default: 0.8,0.95]"),
    click.option("--label-smoothing", type=float, metavar="SHARE", help="[default: 0.1]"),
    click.option("--schedule", type=click.Choice(SCHEDULES), help="When rates change.  [default: step]"),
    click.option("--warmup", type=float, metavar="SHARE", help="Of the epochs.  [default: 0.1]"),
    click.option("--cooldown", type=float, metavar="SHARE", help="More epochs, at a rate of 1e-8."),
)

protocol = section(
    "Protocol",
    click.option("--choose-by", type=click.Choice(CRITERIA), help="On validation.  [default: loss]"),
    switch("--refit/--no-refit", "After choosing, train again on the training and validation images."),
    click.option("--shots", type=Numbers(int), metavar="K[,L...]", help="Use K images of each class."),
    click.option(
        "--seeds",
        type=int,
        metavar="N",
        help="Make N runs, from --seed on.  [default: 1; for several --shots, 3]",
    ),
)

augmentation = section(
    "Augmentation, in live training",
    click.option(
        "--crop",
        type=click.Choice(CROPS),
        help="Random crops of at least half the area, of at least 8%, or none.  [default: mild]",
    ),
    click.option("--flip/--no-flip", default=None, help="Whether images may be mirrored.  [default: flip]"),
    switch("--randaugment/--no-randaugment", "RandAugment of magnitude 9."),
    click.option("--mixup", type=float, metavar="ALPHA", help="Such as 0.8."),
    click.option("--cutmix", type=float, metavar="ALPHA", help="Such as 1."),
    click.option("--erasing", type=float, metavar="P", help="The chance of random erasing, such as 0.25."),
    click.option("--drop-path", type=float, metavar="P", help="DropPath in the last block, such as 0.1."),
)

max_memory = click.option(
    "--max-memory", type=float, metavar="GB", help="Stream cached tokens that need more.  [default: free]"
)
samples = switch(
    "--samples/--no-samples",
    "Keep eight of your images in the run for the export's check, and thumbnails in its report. Use "
    "--no-samples for a run that you will share.  [default: samples]",
)
