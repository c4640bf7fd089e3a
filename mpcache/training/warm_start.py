"""`--init RUN`: continuing from a trained head, and from its tuning if it has one."""

from mpcache.config.training import TrainConfig
from mpcache.errors import MpcacheError, some_of
from mpcache.figures import blocks_text
from mpcache.heads.head import Head
from mpcache.runs.restoring import restore_head
from mpcache.runs.run import Run
from mpcache.specs import Json, differences
from mpcache.training.data import TrainingData


def require_same_model(earlier: Run, config: TrainConfig) -> None:
    """Options that the user leaves out are taken from the earlier run."""
    if earlier.blocks:
        raise MpcacheError(
            f"Training cannot continue from {config.tuning.init}: its head reads "
            f"{blocks_text(earlier.blocks)}, and a tuning's head reads the last. Make that run with --blocks "
            "set to the last block, or leave out --init."
        )
    recorded: Json = {"head": earlier.head, **earlier.head_options}
    wanted: Json = {"head": config.head, **config.head_options.given()}
    if earlier.tuning:
        recorded |= {"tuning": earlier.tuning, "--from-block": earlier.from_block, **earlier.tuning_options}
        wanted |= {
            "tuning": config.tune,
            "--from-block": config.tuning.from_block,
            **config.tuning.options.given(),
        }
    _refuse(differences(recorded, recorded | wanted), config)


def continued_head(earlier: Run, data: TrainingData, config: TrainConfig) -> Head:
    _refuse(earlier.backbone.conflicts_with(data.backbone), config)
    _refuse(differences({"task": earlier.task}, {"task": data.dataset.task}), config)
    if earlier.classes != data.dataset.classes:
        odd = sorted(set(earlier.classes) ^ set(data.dataset.classes))
        _refuse([f"classes differ, in {some_of(odd) or 'their order'}"], config)
    return restore_head(earlier).head.requires_grad_()


def _refuse(differing: list[str], config: TrainConfig) -> None:
    if differing:
        raise MpcacheError(
            f"Training cannot continue from {config.tuning.init}: its {'; '.join(differing[:5])}. "
            "Use the same settings and data, or leave out --init."
        )
