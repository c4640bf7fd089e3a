import pytest
import torch

from mpcache.runtime.devices import computing_in


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch was built without oneDNN")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(300, 256), (2, 150, 256), (2, 15, 10, 256)])
def test_large_layers_give_the_same_values(shape, bias, monkeypatch):
    monkeypatch.setattr("mpcache.runtime.devices._beats_mkl", lambda: True)
    layer, values = (
        torch.nn.Linear(256, 256, bias),
        torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]),
    )
    with torch.no_grad(), torch.profiler.profile() as profile, computing_in("fp32", torch.device("cpu")):
        found = layer(values)
    assert "aten::mkldnn_linear" in {event.name for event in profile.events()}
    torch.testing.assert_close(found, layer(values))
