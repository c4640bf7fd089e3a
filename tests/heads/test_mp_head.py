import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F

from mpcache.features import Features
from mpcache.heads import HEADS
from mpcache.specs import FeatureShape


def random_head(tokens, **options):
    torch.manual_seed(0)
    head = HEADS["mp"](FeatureShape(summary_width=10, tokens=tokens, token_width=12), 4, **options)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return head, Features(torch.randn(3, 10), torch.randn(3, tokens, 12))


def literal_logits(head, summary, tokens, centring):
    """The method step by step, one image at a time, in float64."""
    weights = {name: parameter.double() for name, parameter in head.named_parameters()}
    rows = []
    for s, x in zip(summary.double(), tokens.double(), strict=True):
        projected = x @ weights["projection.weight"].T + weights["projection.bias"]
        groups = [
            F.layer_norm(h, (128,), weights["norm.weight"], weights["norm.bias"])
            for h in projected.split(128, 1)
        ]
        groups = [h - (h.mean(0) if centring == "tokens" else h.mean()) for h in groups]
        moments = torch.stack([F.normalize(groups[i].T @ groups[i + 1] / len(x), dim=0) for i in range(3)])
        z = F.conv2d(
            F.gelu(F.conv2d(moments, weights["conv1.weight"], stride=2)), weights["conv2.weight"], stride=2
        )
        first = weights["first_order.weight"] @ s + weights["first_order.bias"]
        rows.append((first + weights["second_order.weight"] @ z.flatten() + weights["second_order.bias"]) / 2)
    return torch.stack(rows)


@pytest.mark.parametrize("training", [True, False])
def test_values_and_gradients_match_the_authors_implementation(training):
    reference = {k: torch.tensor(v) for k, v in np.load(tiny.reference_file("mp_head.npz")).items()}
    head = HEADS["mp"](FeatureShape(summary_width=24, tokens=17, token_width=24), 3, centring="scalar")
    head.load_state_dict({name: reference[name.replace(".", "_")] for name in head.state_dict()})
    logits = head.train(training)(Features(reference["summary"], reference["tokens"]))
    F.cross_entropy(logits, reference["labels"]).backward()
    torch.testing.assert_close(logits, reference["logits"], atol=1e-5, rtol=0)
    for name, parameter in head.named_parameters():
        torch.testing.assert_close(
            parameter.grad, reference[f"grad_{name.replace('.', '_')}"], atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("tokens", [4, 32, 130])
@pytest.mark.parametrize("centring", ["tokens", "scalar"])
def test_the_fast_training_path_equals_the_formula(centring, tokens):
    head, features = random_head(tokens, centring=centring)
    found, wanted = head(features), literal_logits(head, *features, centring)
    assert tiny.relative_error(found.detach(), wanted.detach()) < 1e-5
    gradients = [
        torch.autograd.grad(logits.square().sum(), list(head.parameters())) for logits in (found, wanted)
    ]
    for fast, slow in zip(*gradients, strict=True):
        torch.testing.assert_close(fast, slow, atol=1e-4, rtol=1e-3)


def test_parameter_count_for_vit_base():
    head = HEADS["mp"](FeatureShape(summary_width=768, tokens=196, token_width=768), 1000)
    assert sum(parameter.numel() for parameter in head.parameters()) == 4_047_146


@pytest.mark.parametrize("training", [True, False])
def test_identical_tokens_give_finite_values_and_gradients(training):
    head, features = random_head(8)
    logits = head.train(training)(features._replace(tokens=torch.ones(3, 8, 12)))
    logits.sum().backward()
    assert logits.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_a_mixed_in_linear_probe_gives_the_weighted_mean_of_logits():
    head, features = random_head(8)
    linear = torch.nn.Linear(10, 4)
    wanted = 0.7 * head(features) + 0.3 * linear(features.summary)
    head.mix_in(linear, 0.3)
    torch.testing.assert_close(head(features), wanted)
