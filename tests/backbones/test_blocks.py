import pytest
import tiny
import torch

from mpcache import MpcacheError
from mpcache.backbones.loading import load_backbone
from mpcache.config.inputs import BackboneConfig


def backbone_and_images(family):
    torch.manual_seed(0)
    backbone, side = load_backbone(BackboneConfig.build(tiny.tunable(family))), tiny.TUNABLE[family][2]
    for values in backbone.parameters():
        if not values.any():  # such as BEiT's position biases
            values.normal_(std=0.1)
    return backbone, torch.randint(256, (2, side, side, 3), dtype=torch.uint8)


@pytest.mark.parametrize("family", [name for name in tiny.TUNABLE if name != "as-mlp"])
def test_the_blocks_before_and_after_any_cut_give_the_whole(family):
    backbone, images = backbone_and_images(family)
    outputs = backbone.block_outputs(images, range(1, len(backbone.blocks) + 1))
    assert len(outputs) > 1
    for block, output in outputs.items():
        torch.testing.assert_close(backbone.forward_from(output, block), backbone(images))


@pytest.mark.parametrize("family", ["vit", "eva", "eva-joined"])
def test_patches_keep_their_positions_in_any_order(family):
    backbone, images = backbone_and_images(family)
    output, prefix = backbone.block_outputs(images, [1])[1], backbone.blocks.prefix
    patches = torch.stack([torch.randperm(output.shape[1] - prefix) for _ in images])
    output[:, prefix:] = output[:, prefix:].take_along_dim(patches[:, :, None], dim=1)
    wanted = backbone(images).tokens.take_along_dim(patches[:, :, None], dim=1)
    torch.testing.assert_close(backbone.forward_from(output, 1, patches).tokens, wanted)


def test_another_architecture_is_refused():
    backbone, images = backbone_and_images("as-mlp")
    with pytest.raises(MpcacheError, match="cannot be split"):
        backbone.block_outputs(images, [1])


def test_a_sample_of_equal_patches_gives_what_all_of_them_give():
    """This holds only if attention counts each sampled patch for those that it stands for."""
    backbone, _ = backbone_and_images("vit")
    prefix, patch = torch.randn(2, 5, 16), torch.randn(2, 1, 16)
    whole, sample = (torch.cat([prefix, patch.expand(-1, count, -1)], dim=1) for count in (4, 2))
    wanted = backbone.forward_from(whole, 1).summary
    torch.testing.assert_close(backbone.forward_from(sample, 1, torch.zeros(2, 2)).summary, wanted)
    assert not torch.allclose(backbone.forward_from(sample, 1).summary, wanted, atol=1e-4)
