"""Loading a Backbone from the user's settings, or rebuilding it from a recorded spec."""

import difflib
import json
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import timm.data
import timm.layers
from torch import nn

from mpcache.backbones import checkpoints, transformers_format, transformers_library
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.checkpoints import Checkpoint, Repository, State, hash_state, without_classifier
from mpcache.config.inputs import RANDOM_WEIGHTS, BackboneConfig
from mpcache.errors import DISK_ERRORS, MpcacheError
from mpcache.runtime.devices import seeded
from mpcache.runtime.progress import log
from mpcache.specs import CURRENT_DECODING, BackboneSpec, Json, Preprocessing, Size, resized

# These make timm load other files, or build something that is not a classifier of RGB images.
RESERVED_ARGUMENTS = ("pretrained", "checkpoint_path", "features_only", "in_chans", "cache_dir")
CROP_MODES: Json = {"center": "shortest", "squash": "squash", "border": "longest"}
POSITION_TABLES = ("pos_embed", "rel_pos", "relative_position", "attention_biases")
DINOV2_IN_TIMM = 518  # which would give 1,369 tokens per image
DINOV2_IMG_SIZE = 224


def pretrained_config(name: str) -> Json:
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), n=3)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise MpcacheError(
            f"Unknown backbone {name!r}. Give a timm name, a Hugging Face name such as "
            f"facebook/dinov2-small, or a folder.{hint}"
        )
    try:
        config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise MpcacheError(f"timm has no weights called {name}. It has: {', '.join(tagged)}.") from None
    return config.to_dict()


def timm_preprocessing(config: Json, size: Size) -> Preprocessing:
    fraction = config.get("crop_pct") or timm.data.DEFAULT_CROP_PCT
    return Preprocessing(
        resize_mode=CROP_MODES[config.get("crop_mode") or "center"],
        resize=resized(size, lambda side: math.floor(side / fraction)),
        crop=size,
        interpolation=config.get("interpolation") or "bicubic",
        crop_offset="round",
        mean=tuple(float(value) for value in config.get("mean") or timm.data.IMAGENET_DEFAULT_MEAN),
        std=tuple(float(value) for value in config.get("std") or timm.data.IMAGENET_DEFAULT_STD),
    )


def create(architecture: str, arguments: Json, *, pretrained: bool = False) -> nn.Module:
    """Build a timm model, with a fixed seed. `norm_eps` and `mlp_layer` are JSON stand-ins for classes."""
    if reserved := [name for name in arguments if name.startswith(RESERVED_ARGUMENTS)]:
        raise MpcacheError(
            f"The backbone argument {reserved[0]} is not supported. For weights, use --weights."
        )
    keywords = dict(arguments)
    if isinstance(keywords.get("img_size"), list):
        keywords["img_size"] = tuple(keywords["img_size"])
    if "norm_eps" in keywords:
        keywords["norm_layer"] = partial(nn.LayerNorm, eps=keywords.pop("norm_eps"))
    if keywords.get("mlp_layer") == "SwiGLUPacked":
        keywords["mlp_layer"] = timm.layers.SwiGLUPacked
    if pretrained:  # with another number of classes, timm would let any missing key stay random
        keywords.pop("num_classes", None)
    try:
        with seeded(0):
            return timm.create_model(architecture, pretrained=pretrained, **keywords)
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:600]
        raise MpcacheError(f"timm cannot build {architecture} with {arguments}: {reason}") from None
    except Exception as error:  # the errors of a download share no base class
        is_local = isinstance(error, MemoryError) or getattr(error, "errno", None) in DISK_ERRORS
        if is_local or not pretrained:
            raise
        raise MpcacheError(
            f"The weights of {architecture} cannot be fetched from the Hugging Face Hub "
            f"({type(error).__name__}). Check the connection and run the command again, or give them with "
            "--weights FILE."
        ) from None


def hash_pretrained(model: Any) -> str:
    """Hash the weights, except position tables: timm resizes those, with rounding that varies by CPU."""
    state: State = without_classifier(model.state_dict(), model)
    return hash_state({k: value for k, value in state.items() if not any(t in k for t in POSITION_TABLES)})


def load_backbone(config: BackboneConfig) -> Backbone:
    name = config.backbone.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if not Path(name).is_dir():
        name = name.removeprefix("timm/")
    if "/" not in name and (timm.is_model(name) or not Path(name).is_dir()):
        return _from_timm(config, name, pretrained_config(name), {}, None)
    repository = Repository(name)
    entry = repository.json("config.json")
    if "architecture" in entry:  # timm's own format
        architecture = entry["architecture"]
        saved = entry.get("pretrained_cfg") or entry  # older files keep these at the top level
        timm_config = pretrained_config(architecture) | saved
        return _from_timm(config, architecture, timm_config, entry.get("model_args") or {}, repository)
    load = _converted_to_timm if entry.get("model_type") in transformers_format.MODEL_TYPES else _from_library
    try:
        backbone = load(config, repository, entry)
    except KeyError as error:
        raise MpcacheError(f"The config.json of {name} lacks {error}.") from None
    if not (config.weights or repository.is_local):
        backbone.spec = replace(backbone.spec, origin="transformers", name=name, revision=repository.revision)
    return backbone


def restore_backbone(spec: BackboneSpec, embedded: bytes | None) -> Backbone:
    if spec.needs_embedding:
        assert embedded is not None
        return Backbone(_rebuilt(spec, safetensors.torch.load(embedded)), spec)
    if spec.origin == "timm":
        model = create(spec.architecture, spec.arguments, pretrained=True)
        found = hash_pretrained(model)
    else:
        state = Repository(spec.name, spec.revision).weights()
        model = _rebuilt(spec, state)
        found = hash_state(state)
    if found != spec.weights_hash:
        raise MpcacheError(
            f"The weights now published as {spec.name} are not those that the features came from. "
            "Restore the earlier weights, or extract and probe again."
        )
    return Backbone(model, spec)


def with_given_settings(preprocessing: Preprocessing, config: BackboneConfig) -> Preprocessing:
    """A backbone's own preprocessing, with the user's settings in place of its values."""
    given = {name: value for name, value in config.given().items() if hasattr(preprocessing, name)}
    if fraction := config.crop_pct:
        given["resize"] = resized(preprocessing.crop, lambda side: int(side / fraction))
    return replace(preprocessing, **given)


def _rebuilt(spec: BackboneSpec, state: State) -> nn.Module:
    """Build a spec's model, with its embedded weights or with those of its Transformers checkpoint."""
    origin = "the stored copy" if spec.needs_embedding else spec.name
    if spec.architecture == transformers_library.ARCHITECTURE:
        if spec.needs_embedding:
            state = {key.removeprefix(transformers_library.WRAPPER_PREFIX): v for key, v in state.items()}
        return transformers_library.create(spec.arguments, state, origin)
    model = create(spec.architecture, spec.arguments)
    state = state if spec.needs_embedding else transformers_format.convert(state, spec.arguments)
    checkpoints.load_strictly(model, state, origin, spec.name)
    return model


def _checkpoint(config: BackboneConfig, repository: Repository | None) -> Checkpoint:
    if config.weights:
        return checkpoints.read_checkpoint(Path(config.weights))
    assert repository is not None
    return {(): repository.weights()}


def _from_timm(
    config: BackboneConfig, architecture: str, entry: Json, defaults: Json, repository: Repository | None
) -> Backbone:
    arguments = defaults | config.arguments
    native = min(entry["input_size"][1:])
    if "dinov2" in architecture and native == DINOV2_IN_TIMM:
        native = DINOV2_IMG_SIZE
    size = config.size or native
    if entry.get("fixed_input_size") or "img_size" in arguments:
        arguments["img_size"] = size
    preprocessing = timm_preprocessing(entry, size)
    if config.weights is None and repository is None:
        if not any(entry.get(source) for source in ("hf_hub_id", "url", "file")):
            raise MpcacheError(
                f"timm has no published weights for {architecture}. Give --weights FILE, or --weights none "
                "for random ones."
            )
        model = create(architecture, arguments, pretrained=True)
        # The tag pins the weights: timm's default for a bare name may change.
        pinned = f"{entry['architecture']}.{entry['tag']}" if entry.get("tag") else architecture
        return _as_backbone(config, model, pinned, arguments, preprocessing, None)

    model = create(architecture, arguments)
    architecture = architecture.partition(".")[0]
    if config.weights == RANDOM_WEIGHTS:
        return _as_backbone(config, model, architecture, arguments, preprocessing, None)
    origin = config.weights or config.backbone
    convert = partial(checkpoints.to_timm_layout, model=model)
    state = checkpoints.load_best_fit(model, _checkpoint(config, repository), convert, origin, architecture)
    if checkpoints.is_moco(state):  # timm has no entry that carries MoCo's preprocessing
        imagenet = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}
        preprocessing = timm_preprocessing(entry | imagenet | {"crop_pct": 0.875}, size)
    if config.weights and not (config.mean and config.std):
        log.info(
            "A weights file does not say how to normalise. Using mean %s and std %s; "
            "--mean and --std change that.",
            config.mean or preprocessing.mean,
            config.std or preprocessing.std,
        )
    return _as_backbone(config, model, architecture, arguments, preprocessing, state)


def _converted_to_timm(config: BackboneConfig, repository: Repository, entry: Json) -> Backbone:
    preprocessing = transformers_format.preprocessing(entry, repository.image_processor(), config.size)
    arguments = transformers_format.timm_arguments(entry, preprocessing.crop) | config.arguments
    model = create(transformers_format.ARCHITECTURE, arguments)
    state = None
    if config.weights != RANDOM_WEIGHTS:
        origin = config.weights or repository.name
        convert = partial(transformers_format.convert, arguments=arguments)
        checkpoint = _checkpoint(config, repository)
        state = checkpoints.load_best_fit(model, checkpoint, convert, origin, "its config.json")
    return _as_backbone(config, model, transformers_format.ARCHITECTURE, arguments, preprocessing, state)


def _from_library(config: BackboneConfig, repository: Repository, entry: Json) -> Backbone:
    preprocessing = transformers_library.preprocessing(entry, repository.image_processor(), config.size)
    if "config" in config.arguments:  # an existing cache passes its own
        arguments = config.arguments
    elif config.arguments:
        raise MpcacheError(f"--backbone-args is for timm's models, and {repository.name} is not one.")
    else:
        arguments = {"config": transformers_library.complete_config(entry), "img_size": preprocessing.crop}
    state: State | None
    if config.weights and config.weights != RANDOM_WEIGHTS:
        model, state = transformers_library.create_from(arguments, _checkpoint(config, None), config.weights)
    else:
        state = None if config.weights else repository.weights()
        model = transformers_library.create(arguments, state, repository.name)
    return _as_backbone(config, model, transformers_library.ARCHITECTURE, arguments, preprocessing, state)


def _as_backbone(
    config: BackboneConfig,
    model: nn.Module,
    architecture: str,
    arguments: Json,
    preprocessing: Preprocessing,
    state: State | None,
) -> Backbone:
    """`state` has the weights as their file has them. It is None for random ones, and for timm's own."""
    origin: Any
    if state is not None:
        origin = "file"
        weights_hash = hash_state(state)
    elif config.weights == RANDOM_WEIGHTS:
        origin = "random"
        weights_hash = hash_state(without_classifier(model.state_dict(), model))
    else:
        origin = "timm"
        weights_hash = hash_pretrained(model)
    spec = BackboneSpec(
        name=config.backbone,
        origin=origin,
        revision=None,
        architecture=architecture,
        arguments=json.loads(json.dumps(arguments)),
        weights_hash=weights_hash,
        preprocessing=replace(with_given_settings(preprocessing, config), **CURRENT_DECODING),
        pool=config.pool,
    )
    return Backbone(model, spec)
