import pytest
import torch

from mpcache.devices import computing_in


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the CPU has no AVX-512")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(300, 256), (2, 150, 256), (2, 15, 10, 256)])
def test_large_layers_give_the_same_values(shape, bias):
    layer, values = (
        torch.nn.Linear(256, 256, bias),
        torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]),
    )
    with torch.no_grad(), torch.profiler.profile() as profile, computing_in("fp32", torch.device("cpu")):
        found = layer(values)
    assert "aten::mkldnn_linear" in {event.name for event in profile.events()}
    torch.testing.assert_close(found, layer(values))
