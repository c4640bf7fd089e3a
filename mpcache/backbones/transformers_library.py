"""Any other Transformers vision model, run by that library itself.

Only the library's own classes are used: code that comes with a checkpoint never runs.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mpcache.backbones import transformers_format
from mpcache.backbones.checkpoints import Checkpoint, State, announce_choice, candidates, misfits_text
from mpcache.data.images.loader import fit
from mpcache.errors import MpcacheError, import_extra
from mpcache.runtime.devices import seeded
from mpcache.specs import Json, Preprocessing, Size, read_size, sides

ARCHITECTURE = "transformers"  # in a spec, whose arguments are then the model's `config` and the `img_size`
WRAPPER_PREFIX = "model."  # of the keys of a LibraryModel
NOT_OF_THE_FEATURES = (
    "_name_or_path",
    "architectures",
    "auto_map",
    "id2label",
    "label2id",
    "transformers_version",
)
CONVNEXT_SQUASHES_FROM = 384
ROUNDING = 0.02  # processors that resize with PyTorch differ from Pillow by less


class LibraryModel(nn.Module):
    """Its features are the last hidden state, and its summary is the library's pooled output."""

    pretrained_cfg: ClassVar[Json] = {}  # it has no classifier

    def __init__(self, model: Any, size: Size) -> None:
        super().__init__()
        self.model = model
        config = model.config
        is_resized = sides(read_size(getattr(config, "image_size", size))) != sides(size)
        can_resize = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if is_resized and can_resize else {}
        self._patches = None  # of a model that may also have class and register tokens
        if isinstance(getattr(config, "patch_size", None), int) and not hasattr(config, "depths"):
            self._patches = (sides(size)[0] // config.patch_size) * (sides(size)[1] // config.patch_size)

    def summary_and_tokens(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        output = self.model(pixel_values=pixels, **self._options)
        states = output.last_hidden_state
        summary = output.get("pooler_output")
        states = states.flatten(2).transpose(1, 2) if states.ndim == 4 else states
        prefix = states.shape[1] - (self._patches or states.shape[1])
        if prefix < 0:
            raise ValueError("it does not give a token for each patch")
        if summary is None:
            summary = states[:, 0] if prefix else states.mean(1)
        return summary.flatten(1), states[:, prefix:]


def complete_config(config: Json) -> Json:
    """Write out the library's present defaults. Of a model such as CLIP, only the vision half is kept."""
    with library(config.get("model_type")) as transformers:
        whole = _model_config(transformers, config)
        part = getattr(whole, "vision_config", None) or whole
    return {name: value for name, value in part.to_dict().items() if name not in NOT_OF_THE_FEATURES}


def preprocessing(config: Json, processor: Json, size: Size | None) -> Preprocessing:
    """Translate an image processor's settings, and check on a picture that they are all that it does."""
    with library(config.get("model_type")) as transformers:
        name = processor.get("image_processor_type") or processor.get("feature_extractor_type", "")
        name = name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast").removesuffix("Pil")
        if "ImageProcessor" not in name:
            raise ValueError("its preprocessor_config.json names no image processor")
        image_processor = getattr(transformers, name).from_dict(processor)
        settings = _processor_settings(image_processor)
        native = transformers_format.preprocessing(config, settings, None)
        colours = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
        picture = Image.fromarray(colours).resize((400, 300), Image.Resampling.BICUBIC)
        wanted = image_processor(picture, return_tensors="pt")["pixel_values"][0].numpy().T
        ours = ((fit(picture, native) / 255 - native.mean) / native.std).swapaxes(0, 1)
        if wanted.shape != ours.shape or np.abs(wanted - ours).mean() > ROUNDING * wanted.std():
            raise ValueError(
                f"its {name} does more than resize, crop and normalise; give timm's name instead"
            )
    return transformers_format.preprocessing(config, settings, size)


def _processor_settings(processor: Any) -> Json:
    """Include the defaults, which a preprocessor_config.json may leave out."""
    settings: Json = {name: getattr(processor, name, None) for name in ("resample", "rescale_factor")}
    kinds: Json = {"size": dict, "crop_size": dict, "image_mean": list, "image_std": list}
    for name, kind in kinds.items():
        if value := getattr(processor, name, None):
            settings[name] = kind(value)
    for name in ("do_center_crop", "do_rescale", "do_normalize"):
        settings[name] = bool(getattr(processor, name, False))
    if fraction := getattr(processor, "crop_pct", None):  # ResNet and ConvNeXt
        side = settings["size"]["shortest_edge"]
        if side >= CONVNEXT_SQUASHES_FROM:
            settings["size"] = {"height": side, "width": side}
        else:
            settings["size"] = {"shortest_edge": int(side / fraction)}
            settings |= {"crop_size": side, "do_center_crop": True}
    return settings


def create(arguments: Json, state: State | None, origin: object) -> LibraryModel:
    model = library_model(arguments["config"], state, origin, "pixel_values")
    return LibraryModel(model, read_size(arguments["img_size"]))


def library_model(settings: Json, state: State | None, origin: object, main_input: str) -> Any:
    """Build the model with these weights, or with seeded random ones. The library renames older keys."""
    with library(settings.get("model_type")) as transformers, seeded(0):
        config = _model_config(transformers, settings)
        kind = transformers.MODEL_MAPPING[type(config)]
        if kind.main_input_name != main_input:
            raise ValueError("it does not take images")
        if getattr(config, "mask_ratio", None) is not None:
            raise ValueError("it masks patches at random; give timm's name, such as vit_base_patch16_224.mae")
        if state is None:
            model = kind(config)
        else:
            options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
            model, report = kind.from_pretrained(None, config=config, state_dict=dict(state), **options)
            _require_complete(model, report, origin)
    return model.eval()


def create_from(arguments: Json, checkpoint: Checkpoint, origin: object) -> tuple[LibraryModel, State]:
    """Build the model with the first set of weights in a user's file that fits it."""
    fewest = len(create(arguments, None, origin).state_dict()) // 2
    fitting: dict[str, tuple[LibraryModel, State]] = {}
    faults = []
    for name, state in candidates(checkpoint, fewest).items():
        if not any(name.startswith(f"{outer}.") for outer in fitting):
            try:
                fitting[name] = create(arguments, state, origin), state
            except MpcacheError as error:
                faults.append(error)
    if not fitting:
        raise faults[0]
    taken, *others = fitting
    announce_choice(origin, taken, others)
    return fitting[taken]


def _require_complete(model: Any, report: Json, origin: object) -> None:
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    if missing and all(key.startswith("pooler.") for key in missing):  # a classifier is saved without it
        model.pooler = None
        missing = []
    # A text model or a classifier may be left over, but not a further layer of this model.
    known = {re.sub(r"\d+", "", key) for key in model.state_dict() if not key.endswith("num_batches_tracked")}
    forms = {key: re.sub(r"\d+", "", key) for key in report["unexpected_keys"]}
    prefixes = ("", f"{model.base_model_prefix}.", "vision_model.")
    unexpected = [key for key, form in forms.items() if any(form.removeprefix(p) in known for p in prefixes)]
    misshapen = [entry[0] for entry in report["mismatched_keys"]]
    faults = {"Missing": missing, "Unexpected": sorted(unexpected), "Wrong shape": sorted(misshapen)}
    if problems := misfits_text(faults):
        raise MpcacheError(f"The weights in {origin} do not fit its config.json. {problems}.")


def _model_config(transformers: Any, config: Json) -> Any:
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError("the transformers library does not know that type")
    # These could make the library fetch a kernel, or another model, from the Hub.
    if config.get("quantization_config") or config.get("backbone"):
        raise ValueError("it is quantised, or built on another checkpoint")
    config = {name: value for name, value in config.items() if "implementation" not in name}
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config, attn_implementation="eager")


@contextmanager
def library(model_type: object) -> Iterator[Any]:
    """Yield the library, silenced, and turn its errors into ours."""
    purpose = f"A Transformers model of type {model_type!r}"
    transformers = import_extra("transformers", "transformers", purpose)
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except (MpcacheError, MemoryError):
        raise
    except Exception as error:  # the library's errors share no base class
        reason = " ".join(str(error).split())[:300]
        raise MpcacheError(
            f"The Transformers model of type {model_type!r} cannot be loaded: {reason}."
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
