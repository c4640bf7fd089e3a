"""Loading a Backbone from the user's settings, or rebuilding it from a recorded spec."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import timm.data
from torch import nn

from mpcache.backbones import checkpoints, timm_models, transformers_format
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.repository import Repository
from mpcache.config.inputs import RANDOM_WEIGHTS, BackboneConfig
from mpcache.errors import MpcacheError
from mpcache.progress import log
from mpcache.specs import LARGE_JPEG_PIXELS, BackboneSpec, Json, Preprocessing

DINOV2_IMG_SIZE, DINOV2_IN_TIMM = 224, 518  # 518 pixels would give 1,369 tokens per image


def load_backbone(config: BackboneConfig) -> Backbone:
    name = config.backbone.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if not Path(name).is_dir():
        name = name.removeprefix("timm/")
    if "/" not in name and (timm.is_model(name) or not Path(name).is_dir()):
        return _from_timm(config, name, timm_models.pretrained_config(name), {}, None)
    repository = Repository(name)
    entry = repository.json("config.json")
    if "architecture" in entry:  # timm's own format
        own = entry.get("pretrained_cfg", entry)  # older files keep these at the top level
        timm_config = timm_models.pretrained_config(entry["architecture"]) | own
        return _from_timm(config, entry["architecture"], timm_config, entry.get("model_args", {}), repository)
    if entry.get("model_type") not in transformers_format.MODEL_TYPES:
        raise MpcacheError(
            f"{name} is a Transformers model of type {entry.get('model_type')!r}; mpcache converts only "
            f"{', '.join(transformers_format.MODEL_TYPES)}. For others, give the model's timm name."
        )
    try:
        return _from_transformers(config, repository, entry)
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


def with_given_settings(own: Preprocessing, config: BackboneConfig) -> Preprocessing:
    """A backbone's own preprocessing, with the user's settings in place of its values."""
    given = {name: value for name, value in config.given().items() if hasattr(own, name)}
    return replace(own, resize=int(own.crop / config.crop_pct) if config.crop_pct else own.resize, **given)


def _from_timm(
    config: BackboneConfig, architecture: str, entry: Json, defaults: Json, repository: Repository | None
) -> Backbone:
    arguments = defaults | config.arguments
    native = min(entry["input_size"][1:])
    side = config.side or (
        DINOV2_IMG_SIZE if "dinov2" in architecture and native == DINOV2_IN_TIMM else native
    )
    if entry.get("fixed_input_size") or "img_size" in arguments:
        arguments["img_size"] = side
    preprocessing = timm_models.preprocessing(entry, side)
    if config.weights is None and repository is None:
        if not any(entry.get(source) for source in ("hf_hub_id", "url", "file")):
            raise MpcacheError(
                f"timm has no published weights for {architecture}. Give --weights FILE, or --weights none "
                "for random ones."
            )
        model = timm_models.create(architecture, arguments, pretrained=True)
        # The tag pins the weights: timm's default for a bare name may change.
        pinned = f"{entry['architecture']}.{entry['tag']}" if entry.get("tag") else architecture
        return _finish(
            config, model, preprocessing, "timm", timm_models.hash_pretrained(model), pinned, arguments
        )

    model = timm_models.create(architecture, arguments)
    architecture = architecture.partition(".")[0]
    if config.weights == RANDOM_WEIGHTS:
        return _finish(config, model, preprocessing, "random", _hash_random(model), architecture, arguments)
    if config.weights:
        state = checkpoints.read_checkpoint(Path(config.weights))
    else:
        assert repository is not None
        state = repository.weights()
    weights_hash = checkpoints.hash_state(state)
    origin = config.weights or config.backbone
    checkpoints.load_strictly(model, checkpoints.to_timm_layout(state, model), origin, architecture)
    if checkpoints.is_moco(state):  # timm has no entry that carries MoCo's preprocessing
        imagenet = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}
        preprocessing = timm_models.preprocessing(entry | imagenet | {"crop_pct": 0.875}, side)
    if config.weights and not (config.mean and config.std):
        log.info(
            "A weights file does not say how to normalise. Using mean %s and std %s; "
            "--mean and --std change that.",
            config.mean or preprocessing.mean,
            config.std or preprocessing.std,
        )
    return _finish(config, model, preprocessing, "file", weights_hash, architecture, arguments)


def _from_transformers(config: BackboneConfig, repository: Repository, entry: Json) -> Backbone:
    processor = repository.json("preprocessor_config.json")
    preprocessing = transformers_format.preprocessing(entry, processor, config.side)
    arguments = transformers_format.timm_arguments(entry, preprocessing.crop) | config.arguments
    architecture = transformers_format.ARCHITECTURE
    model = timm_models.create(architecture, arguments)
    if config.weights == RANDOM_WEIGHTS:
        return _finish(config, model, preprocessing, "random", _hash_random(model), architecture, arguments)
    state = checkpoints.read_checkpoint(Path(config.weights)) if config.weights else repository.weights()
    converted = transformers_format.convert(state, arguments)
    checkpoints.load_strictly(model, converted, config.weights or repository.name, "its config.json")
    weights_hash = checkpoints.hash_state(state)
    if config.weights or repository.is_local:
        return _finish(config, model, preprocessing, "file", weights_hash, architecture, arguments)
    backbone = _finish(config, model, preprocessing, "transformers", weights_hash, architecture, arguments)
    backbone.spec = replace(backbone.spec, name=repository.name, revision=repository.revision)
    return backbone


def _hash_random(model: nn.Module) -> str:
    return checkpoints.hash_state(checkpoints.without_classifier(model.state_dict(), model))


def _finish(
    config: BackboneConfig,
    model: nn.Module,
    preprocessing: Preprocessing,
    origin: Any,
    weights_hash: str,
    architecture: str,
    arguments: Json,
) -> Backbone:
    spec = BackboneSpec(
        name=config.backbone,
        origin=origin,
        revision=None,
        architecture=architecture,
        arguments=json.loads(json.dumps(arguments)),
        weights_hash=weights_hash,
        preprocessing=replace(
            with_given_settings(preprocessing, config), reduce_jpeg_above=LARGE_JPEG_PIXELS
        ),
        pool=config.pool,
    )
    return Backbone(model, spec)
