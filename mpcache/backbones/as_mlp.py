"""AS-MLP (Lian et al., ICLR 2022), which timm lacks. Importing this registers it there.

Modules are named as in the authors' checkpoints, so that `--weights` loads those.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import GroupNorm1, Mlp
from timm.models import build_model_with_cfg, checkpoint_seq, generate_default_cfgs, register_model
from torch import Tensor, nn

SHIFTS = 5
PATCH = 4
HIDDEN_RATIO = 4


def _shifted(maps: Tensor, axis: int) -> Tensor:
    """Shift each fifth of the channels along `axis` by its own offset (-2 to 2), padding with zeros."""
    reach = SHIFTS // 2
    side = maps.shape[axis]
    padded = F.pad(maps, (reach, reach) if axis == 3 else (0, 0, reach, reach))
    groups = padded.split(math.ceil(maps.shape[1] / SHIFTS), dim=1)
    return torch.cat([group.narrow(axis, 2 * reach - n, side) for n, group in enumerate(groups)], dim=1)


class AxialShift(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2_1, self.conv2_2, self.conv3 = (nn.Conv2d(width, width, 1) for _ in range(4))
        self.norm1 = GroupNorm1(width)
        self.norm2 = GroupNorm1(width)

    def forward(self, maps: Tensor) -> Tensor:
        maps = F.gelu(self.norm1(self.conv1(maps)))
        across = self.conv2_1(_shifted(maps, 3))
        down = self.conv2_2(_shifted(maps, 2))
        return self.conv3(self.norm2(F.gelu(across) + F.gelu(down)))


class AsMlpBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = GroupNorm1(width)
        self.axial_shift = AxialShift(width)
        self.drop_path1 = nn.Identity()
        self.norm2 = GroupNorm1(width)
        self.mlp = Mlp(width, HIDDEN_RATIO * width, use_conv=True)
        self.drop_path2 = nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        maps = maps + self.drop_path1(self.axial_shift(self.norm1(maps)))
        return maps + self.drop_path2(self.mlp(self.norm2(maps)))


class Merging(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = GroupNorm1(4 * width)
        self.reduction = nn.Conv2d(4 * width, 2 * width, 1, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        if maps.shape[2] % 2 or maps.shape[3] % 2:
            raise ValueError("its side must halve evenly at every stage")
        grids = [maps[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)]
        return self.reduction(self.norm(torch.cat(grids, dim=1)))


class Stage(nn.Module):
    def __init__(self, width: int, depth: int, merges: bool) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(AsMlpBlock(width) for _ in range(depth)))
        self.downsample = Merging(width) if merges else nn.Identity()
        self.grad_checkpointing = False

    def forward(self, maps: Tensor) -> Tensor:
        maps = checkpoint_seq(self.blocks, maps) if self.grad_checkpointing else self.blocks(maps)
        return self.downsample(maps)


class AsMlp(nn.Module):
    def __init__(
        self, *, embed_dim: int, depths: Sequence[int], num_classes: int = 1000, in_chans: int = 3
    ) -> None:
        super().__init__()
        widths = [embed_dim * 2**stage for stage in range(len(depths))]
        self.num_classes = num_classes
        self.num_features = widths[-1]
        self.patch_embed = nn.Sequential()
        self.patch_embed.add_module("proj", nn.Conv2d(in_chans, embed_dim, PATCH, stride=PATCH))
        self.patch_embed.add_module("norm", GroupNorm1(embed_dim))
        self.layers = nn.Sequential(
            *(Stage(width, depth, width != widths[-1]) for width, depth in zip(widths, depths, strict=True))
        )
        self.norm = GroupNorm1(widths[-1])
        self.head = nn.Linear(widths[-1], num_classes) if num_classes else nn.Identity()

    def get_classifier(self) -> nn.Module:
        return self.head

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        blocks = [(r"^layers\.(\d+)\.blocks\.(\d+)", None), (r"^layers\.(\d+)\.downsample", (99999,))]
        return {"stem": r"^patch_embed", "blocks": blocks}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for stage in self.modules():
            if isinstance(stage, Stage):
                stage.grad_checkpointing = enable

    def forward_features(self, pixels: Tensor) -> Tensor:
        return self.norm(self.layers(self.patch_embed(pixels)))

    def forward_head(self, maps: Tensor, pre_logits: bool = False) -> Tensor:
        summary = maps.mean((2, 3))
        return summary if pre_logits else self.head(summary)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(pixels))


SIZES: dict[str, dict[str, Any]] = {
    "as_mlp_tiny": {"embed_dim": 96, "depths": (2, 2, 6, 2)},
    "as_mlp_small": {"embed_dim": 96, "depths": (2, 2, 18, 2)},
    "as_mlp_base": {"embed_dim": 128, "depths": (2, 2, 18, 2)},
}
# timm looks for this name. What is left out takes its defaults: 224 pixels, ImageNet's mean and std.
default_cfgs = generate_default_cfgs(
    {name: {"first_conv": "patch_embed.proj", "classifier": "head"} for name in SIZES}
)


def _register(name: str) -> None:
    def build(pretrained: bool = False, **arguments: Any) -> AsMlp:
        return build_model_with_cfg(AsMlp, name, pretrained, **SIZES[name] | arguments)

    build.__name__ = name  # timm names a model after its function
    register_model(build)


for name in SIZES:
    _register(name)
