"""Pure functions that convert Transformers-format ViT and DINOv2 checkpoints to timm models."""

import math
import re

import torch
import torch.nn.functional as F
from PIL import Image

from mpcache.backbones.checkpoints import State
from mpcache.errors import MpcacheError
from mpcache.specs import Grid, Json, Preprocessing, Size, make_size, read_size, sides

MODEL_TYPES = ("vit", "dinov2", "dinov2_with_registers")
ARCHITECTURE = "vit_base_patch16_224"  # timm's plain VisionTransformer; every size is an argument
ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}
UNUSED_KEYS = re.compile(r"pooler\.|classifier\.|embeddings\.mask_token")
RENAMES = [
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^layernorm\.", "norm."),
    # The library still saves its first names by default, but a model's state dict has the later ones.
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"attention\.q_proj", "attn.query"),
    (r"attention\.k_proj", "attn.key"),
    (r"attention\.v_proj", "attn.value"),
    (r"attention\.attention\.", "attn."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"intermediate\.dense|mlp\.weights_in", "mlp.fc1"),
    (r"output\.dense|mlp\.(weights_out|down_proj)", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
]
JOINED = {"qkv": ("query", "key", "value"), "fc1": ("gate_proj", "up_proj")}  # timm has one layer for each
# The defaults of each model's image processor, for settings that its file leaves out.
PROCESSOR_DEFAULTS: dict[str, Json] = {
    "vit": {"do_center_crop": False, "resample": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    "dinov2": {
        "do_center_crop": True,
        "resample": 3,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}


def timm_arguments(config: Json, img_size: Size) -> Json:
    is_vit = config["model_type"] == "vit"
    width = config["hidden_size"]
    activation = config.get("hidden_act", "gelu")
    if activation not in ACTIVATIONS:
        raise MpcacheError(f"The activation {activation!r} in config.json is not supported.")
    hidden = config["intermediate_size"] if is_vit else int(width * config.get("mlp_ratio", 4))
    arguments = {
        "img_size": img_size,
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": ACTIVATIONS[activation],
        "norm_eps": config.get("layer_norm_eps", 1e-12 if is_vit else 1e-6),
        "num_classes": 0,
    }
    if not is_vit:
        arguments["init_values"] = 1.0
    if config.get("use_swiglu_ffn"):
        hidden = 2 * ((int(hidden * 2 / 3) + 7) // 8 * 8)  # both halves of the gate
        arguments |= {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
    if config["model_type"] == "dinov2_with_registers":
        arguments |= {"reg_tokens": config.get("num_register_tokens", 4), "no_embed_class": True}
    # timm truncates width * ratio, which could fall one short of a ratio that is not exact in binary.
    ratio = hidden / width
    return arguments | {"mlp_ratio": ratio if int(width * ratio) == hidden else (hidden + 0.5) / width}


def preprocessing(config: Json, processor: Json, img_size: Size | None) -> Preprocessing:
    """Translate an image processor's settings. Those of other models than ViT and DINOv2 must be complete."""
    family = "vit" if config["model_type"] == "vit" else "dinov2"
    settings = PROCESSOR_DEFAULTS[family] | {k: value for k, value in processor.items() if value is not None}
    size = settings.get("size", 224)
    by_shortest = "shortest_edge" in size if isinstance(size, dict) else family == "dinov2"
    resize = _size(size)
    crop = _size(settings.get("crop_size", 224)) if settings["do_center_crop"] else resize
    if img_size:
        lengths = zip(sides(resize), sides(img_size), sides(crop), strict=True)
        resize = make_size(*(round(side * new / old) for side, new, old in lengths))
        crop = img_size
    normalises = settings.get("do_normalize", True)
    # Our mean and std apply to pixels divided by 255; any other rescaling is folded into them.
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    scale = round(255 * factor, 9)
    return Preprocessing(
        resize_mode="shortest" if by_shortest else "squash",
        resize=resize,
        crop=crop,
        interpolation=Image.Resampling(settings["resample"]).name.lower(),
        crop_offset="floor",
        mean=_per_channel(settings["image_mean"] if normalises else 0.0, scale),
        std=_per_channel(settings["image_std"] if normalises else 1.0, scale),
    )


def convert(checkpoint: State, arguments: Json) -> State:
    state = {}
    for key, value in checkpoint.items():
        key = re.sub(rf"^({'|'.join(MODEL_TYPES)})\.", "", key)  # saved with a task's head
        if not UNUSED_KEYS.match(key):
            for pattern, replacement in RENAMES:
                key = re.sub(pattern, replacement, key)
            state[key] = value.float()
    for joined, names in JOINED.items():
        for first in [key for key in state if f".{names[0]}." in key]:
            parts = [first.replace(names[0], name) for name in names]
            if all(part in state for part in parts):
                state[first.replace(names[0], joined)] = torch.cat([state.pop(part) for part in parts])
    if "pos_embed" in state and "cls_token" in state:
        has_registers = "reg_tokens" in arguments
        of_class = state["pos_embed"][:, :1]
        of_patches = state["pos_embed"][:, 1:]
        rows, columns = (side // arguments["patch_size"] for side in sides(read_size(arguments["img_size"])))
        # Only the model with registers antialiases; the wrong choice moves tokens by a tenth.
        of_patches = _resized(of_patches, (rows, columns), has_registers)
        if has_registers:  # timm then adds positions to the patches alone
            state["cls_token"] = state["cls_token"] + of_class
            state["pos_embed"] = of_patches
        else:
            state["pos_embed"] = torch.cat([of_class, of_patches], dim=1)
    return state


def _per_channel(values: float | list[float], scale: float) -> tuple[float, ...]:
    return tuple(value / scale for value in (values if isinstance(values, list) else [values] * 3))


def _size(size: int | Json) -> Size:
    given = {name: side for name, side in size.items() if side} if isinstance(size, dict) else {"": size}
    if given.keys() == {"height", "width"}:
        return make_size(given["height"], given["width"])
    if len(set(given.values())) != 1:
        raise MpcacheError(
            f"preprocessor_config.json asks for the size {size}, and mpcache needs a fixed one."
        )
    return given.popitem()[1]


def _resized(positions: torch.Tensor, grid: Grid, antialias: bool) -> torch.Tensor:
    old = math.isqrt(positions.shape[1])
    if (old, old) == grid or old * old != positions.shape[1]:
        return positions
    maps = positions.unflatten(1, (old, old)).permute(0, 3, 1, 2)
    return F.interpolate(maps, grid, mode="bicubic", antialias=antialias).flatten(2).transpose(1, 2)
