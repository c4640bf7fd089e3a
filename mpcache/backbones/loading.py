"""From the user's choice to a Backbone, and from a recorded spec to the same Backbone again."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import timm.data
from torch import nn

from mpcache.backbones import checkpoints, timm_models, transformers_format
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.repository import Repository
from mpcache.choices import RESIZE_MODES
from mpcache.errors import MpcacheError, require_at_least, require_choice
from mpcache.progress import log
from mpcache.specs import DEFAULT_BACKBONE, BackboneSpec, Json, PixelRule, Preprocessing

RANDOM = "none"
MAX_IMG_SIZE = 4096
DINOV2_IMG_SIZE, DINOV2_IN_TIMM = 224, 518  # the latter would give 1,369 tokens an image


@dataclass(frozen=True, kw_only=True)
class BackboneChoice:
    name: str = DEFAULT_BACKBONE
    weights: str | None = None  # a file, "none" for random weights, or None for the published ones
    img_size: int | None = None
    resize_mode: Any = None
    crop_pct: float | None = None
    arguments: Json = field(default_factory=dict)
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    pixel_rule: PixelRule = field(default_factory=PixelRule)
    pool: int = 1

    def __post_init__(self) -> None:
        require_at_least(1, img_size=self.img_size, pool=self.pool)
        require_choice("--resize-mode", self.resize_mode or RESIZE_MODES[0], RESIZE_MODES)
        if self.crop_pct is not None and not 0.25 <= self.crop_pct <= 1:
            raise MpcacheError(f"--crop-pct is a share of the side, from 0.25 to 1, not {self.crop_pct}.")
        if self.side is not None and not (isinstance(self.side, int) and 0 < self.side <= MAX_IMG_SIZE):
            raise MpcacheError(f"The image size must be one number up to {MAX_IMG_SIZE}, not {self.side}.")
        if self.arguments.get("img_size", self.side) != self.side:
            raise MpcacheError("--img-size and img_size in --backbone-args differ. Give only one.")
        if any(values and len(values) != 3 for values in (self.mean, self.std)) or min(self.std or [1]) <= 0:
            raise MpcacheError("--mean and --std take three numbers each, and --std only positive ones.")
        if not all(0 <= value <= 1 for value in self.mean or ()) or not max(self.std or [1]) < 10:
            raise MpcacheError("--mean and --std are for pixels from 0 to 1. Divide them by 255.")

    @property
    def side(self) -> int | None:
        return self.img_size or self.arguments.get("img_size")


def load_backbone(choice: BackboneChoice) -> Backbone:
    name = choice.name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if not Path(name).is_dir():
        name = name.removeprefix("timm/")
    if "/" not in name and (timm.is_model(name) or not Path(name).is_dir()):
        return _from_timm(choice, name, timm_models.pretrained_config(name), {}, None)
    repository = Repository(name)
    config = repository.json("config.json")
    if "architecture" in config:  # timm's own format
        own = config.get("pretrained_cfg", config)  # older files have no such level
        timm_config = timm_models.pretrained_config(config["architecture"]) | own
        return _from_timm(
            choice, config["architecture"], timm_config, config.get("model_args", {}), repository
        )
    if config.get("model_type") not in transformers_format.MODEL_TYPES:
        raise MpcacheError(
            f"{name} is a Transformers model of type {config.get('model_type')!r}; mpcache converts only "
            f"{', '.join(transformers_format.MODEL_TYPES)}. For others, give the model's timm name."
        )
    try:
        return _from_transformers(choice, repository, config)
    except KeyError as error:
        raise MpcacheError(f"The config.json of {name} lacks {error}.") from None


def restore_backbone(spec: BackboneSpec, embedded: bytes | None) -> Backbone:
    model = timm_models.create(spec.architecture, spec.arguments, pretrained=spec.origin == "timm")
    if spec.needs_embedding:
        assert embedded is not None
        checkpoints.load_strictly(model, safetensors.torch.load(embedded), "the stored copy", spec.name)
        return Backbone(model, spec)
    if spec.origin == "timm":
        found = timm_models.hash_pretrained(model)
    else:
        state = Repository(spec.name, spec.revision).weights()
        found = checkpoints.hash_state(state)
        checkpoints.load_strictly(model, transformers_format.convert(state, spec.arguments), spec.name, "it")
    if found != spec.weights_hash:
        raise MpcacheError(
            f"The weights now published as {spec.name} are not those that the features came from. "
            "Restore the earlier weights, or extract and probe again."
        )
    return Backbone(model, spec)


def _from_timm(
    choice: BackboneChoice, architecture: str, config: Json, defaults: Json, repository: Repository | None
) -> Backbone:
    arguments = defaults | choice.arguments
    native = min(config["input_size"][1:])
    side = choice.side or (
        DINOV2_IMG_SIZE if "dinov2" in architecture and native == DINOV2_IN_TIMM else native
    )
    if config.get("fixed_input_size") or "img_size" in arguments:
        arguments["img_size"] = side
    preprocessing = timm_models.preprocessing(config, side)
    if choice.weights is None and repository is None:
        if not any(config.get(source) for source in ("hf_hub_id", "url", "file")):
            raise MpcacheError(
                f"timm has no published weights for {architecture}. Give --weights FILE, or --weights none "
                "for random ones."
            )
        model = timm_models.create(architecture, arguments, pretrained=True)
        # The tag pins the weights: timm's default for a bare name may change.
        pinned = f"{config['architecture']}.{config['tag']}" if config.get("tag") else architecture
        return _finish(
            choice, model, preprocessing, "timm", timm_models.hash_pretrained(model), pinned, arguments
        )

    model = timm_models.create(architecture, arguments)
    architecture = architecture.partition(".")[0]
    if choice.weights == RANDOM:
        return _finish(choice, model, preprocessing, "random", _hash_random(model), architecture, arguments)
    if choice.weights:
        state = checkpoints.read_checkpoint(Path(choice.weights))
    else:
        assert repository is not None
        state = repository.weights()
    weights_hash = checkpoints.hash_state(state)
    origin = choice.weights or choice.name
    checkpoints.load_strictly(model, checkpoints.to_timm_layout(state, model), origin, architecture)
    if checkpoints.is_moco(state):  # timm has no entry that carries MoCo's preprocessing
        imagenet = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}
        preprocessing = timm_models.preprocessing(config | imagenet | {"crop_pct": 0.875}, side)
    if choice.weights and not (choice.mean and choice.std):
        log.info(
            "A weights file does not say how to normalise. Using mean %s and std %s; "
            "--mean and --std change that.",
            choice.mean or preprocessing.mean,
            choice.std or preprocessing.std,
        )
    return _finish(choice, model, preprocessing, "file", weights_hash, architecture, arguments)


def _from_transformers(choice: BackboneChoice, repository: Repository, config: Json) -> Backbone:
    processor = repository.json("preprocessor_config.json")
    preprocessing = transformers_format.preprocessing(config, processor, choice.side)
    arguments = transformers_format.timm_arguments(config, preprocessing.crop) | choice.arguments
    architecture = transformers_format.ARCHITECTURE
    model = timm_models.create(architecture, arguments)
    if choice.weights == RANDOM:
        return _finish(choice, model, preprocessing, "random", _hash_random(model), architecture, arguments)
    state = checkpoints.read_checkpoint(Path(choice.weights)) if choice.weights else repository.weights()
    converted = transformers_format.convert(state, arguments)
    checkpoints.load_strictly(model, converted, choice.weights or repository.name, "its config.json")
    weights_hash = checkpoints.hash_state(state)
    if choice.weights or repository.is_local:
        return _finish(choice, model, preprocessing, "file", weights_hash, architecture, arguments)
    backbone = _finish(choice, model, preprocessing, "transformers", weights_hash, architecture, arguments)
    backbone.spec = replace(backbone.spec, name=repository.name, revision=repository.revision)
    return backbone


def _hash_random(model: nn.Module) -> str:
    return checkpoints.hash_state(checkpoints.without_classifier(model.state_dict(), model))


def _finish(
    choice: BackboneChoice,
    model: nn.Module,
    preprocessing: Preprocessing,
    origin: Any,
    weights_hash: str,
    architecture: str,
    arguments: Json,
) -> Backbone:
    spec = BackboneSpec(
        name=choice.name,
        origin=origin,
        revision=None,
        architecture=architecture,
        arguments=json.loads(json.dumps(arguments)),
        weights_hash=weights_hash,
        preprocessing=replace(
            preprocessing,
            resize_mode=choice.resize_mode or preprocessing.resize_mode,
            resize=int(preprocessing.crop / choice.crop_pct) if choice.crop_pct else preprocessing.resize,
            mean=choice.mean or preprocessing.mean,
            std=choice.std or preprocessing.std,
            bands=choice.pixel_rule.bands,
            window=choice.pixel_rule.window,
        ),
        pool=choice.pool,
    )
    return Backbone(model, spec)
