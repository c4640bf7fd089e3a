"""Prompted attention, ViT and Swin against slow transcriptions of their formulas, in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from mpcache.backbones.loading import load_backbone
from mpcache.backbones.prompts import AttentionPrompting, PromptedAttention
from mpcache.config.inputs import BackboneConfig
from mpcache.tuning.tuned import Tuned, tuning_named
from mpcache.tuning.tuning import Start

pytestmark = pytest.mark.usefixtures("shortcuts")

VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2}
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 2}
BACKBONES = {
    "supervised": ("vit_tiny_patch16_224", VIT, 48),
    "registers": ("vit_small_patch14_reg4_dinov2", VIT | {"init_values": 0.5}, 42),
    "swin": ("swin_tiny_patch4_window7_224", SWIN, 32),
}


def backbone(kind):
    name, arguments, side = BACKBONES[kind]
    built = load_backbone(
        BackboneConfig(backbone=name, weights="none", backbone_args=arguments, img_size=side)
    )
    torch.manual_seed(0)
    for values in built.parameters():  # at their initial size, biases and attention would hardly matter
        values.add_(0.3 * torch.randn_like(values))
    return built.double()


def prompted(kind, tuning="e2vpt", **options):
    return Tuned(backbone(kind), tuning_named(tuning, options), Start.FRESH).double()


def pixels(kind, count=2):
    side = BACKBONES[kind][2]
    return torch.randint(256, (count, side, side, 3), generator=torch.Generator().manual_seed(1))


def normalised(plain, image):
    return ((image - plain.mean) / plain.std).permute(2, 0, 1)[None]


def attentions(model):
    return [module for module in model.modules() if isinstance(module, PromptedAttention)]


def visual_prompts(model):
    return list(model.inner.model.prompts.tokens)


def literal_head(prompts, head, q, k, v, bias=0):
    """One head of one sequence. `bias` covers the tokens alone."""
    strategy, s = prompts.settings.strategy, math.sqrt(q.shape[1])
    if strategy != "B":
        p = prompts.keys[head]
        v = torch.vstack([p if prompts.values is None else prompts.values[head], v])
    if strategy == "D":
        logits = q @ torch.vstack([p, k]).T
    elif strategy == "A":
        logits = k @ torch.vstack([p, q]).T
    elif strategy == "B":
        g = prompts.query_features[head]
        logits = torch.hstack([g, q]) @ torch.hstack([g, k]).T
    else:
        g, other = prompts.query_features[head], prompts.key_features[head]
        logits = torch.hstack([g, q]) @ torch.hstack([other, torch.vstack([p, k])]).T
    logits = logits / s
    logits[:, -len(q) :] += bias
    return logits.softmax(1) @ v


def literal_attention(attention, prompts, tokens, bias=None):
    q, k, v = (part.chunk(attention.num_heads, 1) for part in attention.qkv(tokens).chunk(3, 1))
    heads = [
        literal_head(prompts, h, q[h], k[h], v[h], 0 if bias is None else bias[h])
        for h in range(attention.num_heads)
    ]
    return attention.proj(torch.hstack(heads))


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("strategy", "ABCD")
def test_each_strategy_with_a_padding_mask(strategy, separate, place):
    torch.manual_seed(0)
    settings = AttentionPrompting(length=3, strategy=strategy, separate=separate, place=place)
    prompts = PromptedAttention(settings, heads=2, head_width=4, tokens=5).double()
    q, k, v = torch.randn(3, 2, 2, 5, 4, dtype=torch.float64)
    visible = torch.tensor([[True] * 5, [True] * 3 + [False] * 2])
    found = prompts(q, k, v, visible[:, None, None])
    for n, h in torch.cartesian_prod(torch.arange(2), torch.arange(2)):
        wanted = literal_head(prompts, h, q[n, h], k[n, h], v[n, h], visible[n].double().log())
        torch.testing.assert_close(found[n, h], wanted)


def test_both_initialisations():
    torch.manual_seed(0)
    he, normal = (
        PromptedAttention(AttentionPrompting(length=5, initialisation=name), 12, 64, 0).keys
        for name in ("he", "normal")
    )
    assert he.abs().max().item() == pytest.approx(math.sqrt(6 / (5 * 64)), rel=0.01)
    assert normal.std().item() == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize(
    ("kind", "strategy", "read_out"),
    [
        *(("registers", strategy, "own") for strategy in "ABCD"),
        ("supervised", "D", "own"),
        ("supervised", "D", "mae"),
    ],
)
def test_vit(kind, strategy, read_out):
    plain, model = (
        backbone(kind),
        prompted(kind, prompts=3, kv_prompts=2, kv_strategy=strategy, read_out=read_out),
    )
    vit, prefix = plain.model, plain.model.num_prefix_tokens
    for image, summary, tokens in zip(pixels(kind), *model(pixels(kind)), strict=True):
        x = vit._pos_embed(vit.patch_embed(normalised(plain, image)))[0]
        for block, visual, prompts in zip(vit.blocks, visual_prompts(model), attentions(model), strict=True):
            x = torch.vstack([x[:prefix], visual, x[-9:]])
            x = x + block.ls1(literal_attention(block.attn, prompts, block.norm1(x)))
            x = x + block.ls2(block.mlp(block.norm2(x)))
        if read_out == "mae":
            torch.testing.assert_close(summary, F.layer_norm(x[1:].mean(0), (16,), eps=1e-6))
        else:  # MoCo v3 is read in this way too
            torch.testing.assert_close((summary, tokens), (vit.norm(x)[0], vit.norm(x)[-9:]))


def test_shallow_prompts_enter_once_and_propagate():
    plain, model = backbone("supervised"), prompted("supervised", "vpt-shallow", prompts=3)
    vit, [image], [visual] = plain.model, pixels("supervised", 1), visual_prompts(model)
    x = vit._pos_embed(vit.patch_embed(normalised(plain, image)))[0]
    wanted = vit.norm(vit.blocks(torch.vstack([x[:1], visual, x[1:]])[None]))
    torch.testing.assert_close(model(image[None]).summary, wanted[:, 0])


def literal_swin_attention(block, prompts, visual, patches):
    """Window by window. Patches that the shift has wrapped round the edge do not see the others."""
    side, window, shift = len(patches), block.window_size[0], block.shift_size[0]
    table, outputs, copies = block.attn.relative_position_bias_table, torch.zeros_like(patches), []
    for top, left in torch.cartesian_prod(*[torch.arange(shift, side + shift, window)] * 2).tolist():
        places = [(top + i, left + j) for i in range(window) for j in range(window)]
        bias = patches.new_zeros(block.attn.num_heads, *[len(visual) + len(places)] * 2)
        for a, (i, j) in enumerate(places, len(visual)):
            for b, (k, m) in enumerate(places, len(visual)):
                bias[:, a, b] = table[(i - k + window - 1) * (2 * window - 1) + j - m + window - 1]
                bias[:, a, b] -= 100 * ((i // side, j // side) != (k // side, m // side))
        tokens = torch.vstack([visual, *(patches[i % side, j % side] for i, j in places)])
        attended = literal_attention(block.attn, prompts, tokens, bias)
        copies.append(attended[: len(visual)])
        for (i, j), row in zip(places, attended[len(visual) :], strict=True):
            outputs[i % side, j % side] = row
    return sum(copies) / len(copies), outputs


@pytest.mark.parametrize(
    ("strategy", "place", "is_deep"),
    [*((strategy, "before", True) for strategy in "ABCD"), ("D", "after", True), ("D", "before", False)],
)
@torch.no_grad()
def test_swin(strategy, place, is_deep):
    plain = backbone("swin")
    model = prompted("swin", prompts=3, kv_prompts=2, kv_strategy=strategy, kv_place=place)
    if not is_deep:
        model.inner.model.prompts.depth = 1
    swin = plain.model
    assert all(stage.blocks[1].shift_size == (1, 1) for stage in swin.layers)
    for image, summary, tokens in zip(pixels("swin"), *model(pixels("swin")), strict=True):
        x, visual = swin.patch_embed(normalised(plain, image))[0], None
        own = zip(visual_prompts(model), attentions(model), strict=True)
        for number, stage in enumerate(swin.layers):
            if number:
                x = stage.downsample(x[None])[0]
                visual = stage.downsample.reduction(stage.downsample.norm(visual.repeat(1, 4)))
            for block, (fresh, prompts) in zip(stage.blocks, own, strict=False):
                visual = fresh if is_deep or visual is None else visual
                added = literal_swin_attention(block, prompts, block.norm1(visual), block.norm1(x))
                visual, x = visual + added[0], x + added[1]
                visual, x = (part + block.mlp(block.norm2(part)) for part in (visual, x))
        wanted = swin.norm(torch.vstack([visual, x.flatten(0, 1)]))
        torch.testing.assert_close((summary, tokens), (wanted.mean(0), wanted[3:]))


@pytest.mark.parametrize("kind", BACKBONES)
def test_with_no_prompts_the_model_is_the_backbone(kind):
    found = prompted(kind, prompts=0, kv_prompts=0)(pixels(kind))
    torch.testing.assert_close(found, backbone(kind)(pixels(kind)))


@pytest.mark.parametrize("tuning", ["e2vpt", "vpt-shallow"])
@pytest.mark.parametrize("kind", ["registers", "swin"])
def test_an_image_does_not_depend_on_its_batch(kind, tuning):
    model, images = prompted(kind, tuning), pixels(kind, 3)
    alone = torch.cat([model(image[None]).summary for image in images])
    torch.testing.assert_close(model(images).summary, alone)
