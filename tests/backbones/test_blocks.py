import pytest
import tiny
import torch

from mpcache import MpcacheError
from mpcache.backbones.blocks import blocks_of
from mpcache.backbones.loading import load_backbone
from mpcache.config.inputs import BackboneConfig
from mpcache.tuning.tuned import Tuned, tuning_named
from mpcache.tuning.tuning import Start


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("family", ["vit", "swin", "convnext", "resnet"])
def test_the_blocks_before_and_after_any_cut_give_the_whole(family, is_tuned):
    backbone, side = load_backbone(BackboneConfig.build(tiny.tunable(family))), tiny.TUNABLE[family][2]
    if is_tuned:
        Tuned(backbone, tuning_named("ssf", {}), Start.FRESH)
    images, count = (
        torch.randint(256, (2, side, side, 3), dtype=torch.uint8),
        len(blocks_of(backbone.model).blocks),
    )
    outputs = [backbone.forward_to(images, block) for block in range(1, count + 1)]
    assert not torch.equal(outputs[0], outputs[-1])
    for block, output in enumerate(outputs, 1):
        torch.testing.assert_close(backbone.forward_from(output, block), backbone(images))
    with pytest.raises(MpcacheError, match=f"blocks 1 to {count}, and no block {count + 1}"):
        backbone.forward_to(images, count + 1)


def test_another_architecture_is_refused():
    with pytest.raises(MpcacheError, match="cannot be split"):
        load_backbone(BackboneConfig.build(tiny.tunable("as-mlp"))).forward_to(torch.zeros(1, 16, 16, 3), 1)
