import pytest
import torch

from mpcache.metrics.linalg import eigh


@pytest.mark.parametrize("fast_one_fails", [False, True])
def test_nearly_constant_features_are_decomposed(fast_one_fails, monkeypatch):
    """On some processors, LAPACK's fast algorithm does not converge on such a matrix."""

    def fail(matrix):
        raise torch.linalg.LinAlgError

    if fast_one_fails:
        monkeypatch.setattr(torch.linalg, "eigh", fail)
    features = 1e-20 * torch.randn(100, 64, dtype=torch.float64, generator=torch.manual_seed(0))
    features[:, :4] *= 1e20
    scatter = features.T @ features
    values, vectors = eigh(scatter)
    torch.testing.assert_close(vectors * values @ vectors.T, scatter)
    assert values.tolist() == sorted(values.tolist())
