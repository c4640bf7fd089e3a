"""Each head against an independent calculation, and on its way to ONNX. test_mp_head.py has MP's."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from forks import forked_script
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize
from sklearn.utils.class_weight import compute_sample_weight

import mpcache
from mpcache.features import Features
from mpcache.heads import HEADS, ridge
from mpcache.heads.objectives import Classification
from mpcache.heads.pooling import unit_root
from mpcache.runs.restoring import restore_head
from mpcache.runs.run import Run
from mpcache.specs import FeatureShape
from mpcache.training.network import parameter_count

pytestmark = pytest.mark.usefixtures("shortcuts")

VIT_B = FeatureShape(summary_width=768, tokens=196, token_width=768)


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("linear", {}, 769_000),
        ("gap", {"with_summary": True}, 1_538_000),
        ("mhc3", {}, 4_047_146 - 769_000),
        ("attentive", {}, 32 * 768 + 768 * 768 + 769_000),
        *(
            ("mlp", {"layers": k}, n)
            for k, n in {2: 1_361_128, 3: 1_953_256, 5: 3_137_512, 9: 5_506_024}.items()
        ),
        ("gcp", {}, 4_146_216),
        ("bcnn", {"with_summary": True}, 4_915_216),
        ("gcp", {"width": 128, "with_summary": True}, 17_252_432),
        ("isqrt-cov", {"width": 128, "triangle": True}, 8_355_432),
    ],
)
def test_counts_on_vit_base(name, options, count):
    with torch.device("meta"):
        assert parameter_count(HEADS[name](VIT_B, 1000, **options)) == count


def root_by_steps(matrix):
    """Newton-Schulz as it is written down, without the final factor."""
    y, z = matrix / np.trace(matrix), np.eye(len(matrix))
    for _ in range(5):
        w = (3 * np.eye(len(matrix)) - z @ y) / 2
        y, z = y @ w, w @ z
    return y


def random_head(name, tokens=9, **options):
    """The head, its weights, one image's summary and tokens, and its logits."""
    torch.manual_seed(0)
    head = HEADS[name](FeatureShape(summary_width=10, tokens=tokens, token_width=64), 4, **options).eval()
    for values in head.state_dict().values():
        values.copy_(torch.rand(values.shape) + 0.5 if values.ndim < 2 else 0.3 * torch.randn(values.shape))
    features = Features(torch.randn(2, 10), torch.randn(2, tokens, 64))
    weights = {key: values.double().numpy() for key, values in head.state_dict().items()}
    return weights, *(values[1].double().numpy() for values in features), head(features)[1].detach()


def affine(weights, name, values):
    return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


@pytest.mark.parametrize(("tokens", "triangle", "with_summary"), [(4, False, False), (20, True, True)])
@pytest.mark.parametrize("name", ["gap", "gcp", "bcnn", "isqrt-cov"])
def test_pooling_heads(name, tokens, triangle, with_summary):
    options = {} if name == "gap" else {"width": 6, "triangle": triangle}
    weights, s, x, found = random_head(name, tokens, with_summary=with_summary, **options)
    if name == "gap":
        pooled = x.mean(0)
    else:
        x = affine(weights, "projection", x)
        matrix = x.T @ x / tokens if name == "bcnn" else np.cov(x.T, bias=True)
        if name == "isqrt-cov":
            matrix = np.sqrt(np.trace(matrix)) * root_by_steps(matrix)
        pooled = matrix[np.triu_indices(6)] if triangle else matrix.ravel()
        if name == "bcnn":
            [pooled] = normalize([np.sign(pooled) * np.sqrt(np.abs(pooled) + 1e-8)])
    wanted = affine(weights, "classifier", pooled)
    wanted = (wanted + affine(weights, "first_order", s)) / 2 if with_summary else wanted
    assert tiny.relative_error(found, wanted) < 1e-5


@pytest.mark.parametrize(
    ("tokens", "width", "steps", "tolerance"), [(200, 6, 5, 1e-2), (40, 8, 15, 1e-9), (5, 8, 15, 1e-6)]
)
def test_the_square_root_equals_an_eigendecompositions(tokens, width, steps, tolerance):
    x = np.random.default_rng(0).normal(size=(tokens, width))
    values, axes = np.linalg.eigh(x.T @ x)
    root, length = unit_root(torch.tensor(x)[None], steps)
    assert tiny.relative_error((root * length)[0], axes * np.sqrt(values.clip(0)) @ axes.T) < tolerance


def test_attentive():
    weights, _, x, found = random_head("attentive")
    slices = []
    for query, own_map in zip(weights["queries"], weights["values"], strict=True):
        odds = np.exp(x @ query / 8)
        slices.append(odds / odds.sum() @ (x @ own_map))
    normal = (np.concatenate(slices) - weights["norm.running_mean"]) / np.sqrt(
        weights["norm.running_var"] + 1e-5
    )
    assert tiny.relative_error(found, affine(weights, "classifier", normal)) < 1e-5


def test_mlp():
    weights, s, _, found = random_head("mlp", layers=3)
    for first in (0, 4):
        mean, variance, scale, shift = (
            weights[f"hidden.{first + 2}.{part}"]
            for part in ("running_mean", "running_var", "weight", "bias")
        )
        s = (affine(weights, f"hidden.{first}", s).clip(0) - mean) / np.sqrt(variance + 1e-5) * scale + shift
    assert tiny.relative_error(found, affine(weights, "classifier", s)) < 1e-5


def test_mhc3_is_the_second_term_of_mp():
    weights, s, x, of_mp = random_head("mp", width=16, groups=2)
    head = HEADS["mhc3"](FeatureShape(summary_width=10, tokens=9, token_width=64), 4, width=16, groups=2)
    head.load_state_dict({name: torch.tensor(weights[name]) for name in head.state_dict()})
    [found] = head(Features(None, torch.tensor(x).float()[None])).detach()
    assert tiny.relative_error(found, 2 * of_mp.numpy() - affine(weights, "first_order", s)) < 1e-5


def uncalibrated_logits(run, cache):
    features = (torch.tensor(tiny.examples(cache, "test", name)[0]).float() for name in ("summary", "tokens"))
    return restore_head(Run.load(Path(run))).head(Features(*features)).numpy()


def test_knn_equals_scikit_learns(digits):
    count = mpcache.probe(digits, "run", head="knn")["choices"]["neighbours"]
    oracle = KNeighborsClassifier(count, metric="cosine", weights=lambda gaps: np.exp((1 - gaps) / 0.07))
    wanted = oracle.fit(*tiny.examples(digits, "train")).predict_proba(tiny.examples(digits, "test")[0])
    assert count > 1
    np.testing.assert_allclose(np.exp(uncalibrated_logits("run", digits)), wanted + 0.001, atol=1e-4)


@pytest.mark.parametrize("balance", [False, True])
@pytest.mark.parametrize("width", [8, 32], ids=["primal", "dual"])
def test_ridge_equals_scikit_learns(width, balance, digits):
    choices = mpcache.probe(digits, "run", head="ridge", width=width, balance=balance, refit=False)["choices"]
    tokens, labels = tiny.examples(digits, "train", "tokens")
    axes, one_hot = PCA(width).fit(tokens.reshape(-1, 64)), np.eye(10)[labels]

    def blocks(split):
        projected = (normalize(axes.transform(x)) for x in tiny.examples(digits, split, "tokens")[0])
        moments = np.array([root_by_steps(x.T @ x)[np.triu_indices(width)] for x in projected])
        return moments, tiny.examples(digits, split)[0]

    train, test = blocks("train"), blocks("test")

    def inputs(parts):
        sets = zip(parts, train, choices["kernels"], strict=True)
        scaled = [share**0.5 * normalize(part - seen.mean(0)) for part, seen, share in sets]
        return np.hstack([*scaled, np.ones((len(parts[0]), 1))])

    weights = compute_sample_weight("balanced", labels) if balance else None
    oracle = Ridge(choices["penalty"], fit_intercept=False).fit(inputs(train), one_hot, weights)
    wanted = choices["sharpness"] * oracle.predict(inputs(test))
    assert tiny.relative_error(uncalibrated_logits("run", digits), wanted) < 2e-3


def test_ridge_weights_the_inputs_that_predict_other_groups():
    """One set shows the class, and one only the subject, which is enough if retakes are not left out too."""
    random = torch.Generator().manual_seed(0)
    subjects = torch.arange(120) // 4
    targets = subjects % 3
    of_class = torch.eye(20)[targets] + 0.5 * torch.randn(120, 20, generator=random)
    of_subject = torch.randn(30, 200, generator=random)[subjects]
    sets = [torch.nn.functional.normalize(values) for values in (of_class, of_subject)]
    objective = Classification(targets, 3, False)
    assert ridge.choose_weighting(sets, targets, subjects, objective).kernels[0] > 0.9
    assert ridge.choose_weighting(sets, targets, torch.arange(120), objective).kernels[0] < 0.5


def test_ridge_on_more_images_than_it_holds_learns_from_them_all(digits, monkeypatch):
    held = mpcache.probe(digits, "held", head="ridge", width=16)["metrics"]["test"]["top1"]
    monkeypatch.setattr(ridge, "DUAL_IMAGES", 80)
    monkeypatch.setattr(ridge, "CHOOSING_IMAGES", 60)
    assert mpcache.probe(digits, "passing", head="ridge", width=16)["metrics"]["test"]["top1"] > held - 0.04


@pytest.mark.parametrize("head", [name for name in HEADS if name not in ("linear", "mp")])
def test_each_head_learns_reloads_and_exports(head, digits):
    result = mpcache.probe(digits, "run", head=head, precision="fp32")
    assert result["metrics"]["test"]["top1"] > 0.3  # chance is 0.1
    assert mpcache.evaluate("run", digits)["metrics"] == result["metrics"]
    mpcache.export_onnx("run", head_only=True, device="cpu")
    served = mpcache.evaluate("run.onnx", digits, split="test")["metrics"]["test"]
    assert served["top1"] == pytest.approx(result["metrics"]["test"]["top1"], abs=0.03)


def test_the_page_on_adding_a_head(cache):
    page = (tiny.REPOSITORY / "docs/architecture.md").read_text().partition("### A new head")[2]
    module, registration, commands = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    shutil.copytree(tiny.REPOSITORY / "mpcache", "mpcache", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(cache, "photos.zarr")
    Path(re.search(r"Save this as `(.*?)`", page)[1]).write_text(module)
    registry, (first, entry) = Path("mpcache/heads/__init__.py"), registration.split("\n\n")
    registry.write_text(
        registry.read_text().replace("\nHEADS", f"{first}\nHEADS").replace("}\n", f"{entry}}}\n")
    )
    script = (
        "import sys\nfor name in [n for n in sys.modules if n.startswith('mpcache')]: del sys.modules[name]\n"
    )
    script += "sys.path.insert(0, '.')\nfrom mpcache.cli.main import main\n"
    script += "for line in sys.argv[1:]: main(line.split()[1:], standalone_mode=False)"
    forked_script(script, *commands.splitlines())
    assert mpcache.evaluate("run.onnx", cache.with_suffix(""))["metrics"]["test"]["top1"] == 1


def test_a_head_that_knows_nothing_does_not_answer_the_rarest_class():
    trained = torch.tensor([0] * 80 + [1] * 18 + [2] * 2)
    prior = trained.bincount().log().expand(20, -1)
    serving = Classification(trained, 3, None).serving(prior, torch.arange(20) % 3)
    assert serving.scale[0] < 0.2
    assert serving.applied(prior.numpy()).argmax(1).tolist() == [0] * 20


@pytest.mark.parametrize("separation", [0.5, 1, 3])
def test_the_shift_to_rare_classes_costs_little_top1_however_weak_the_head(separation):
    random = torch.Generator().manual_seed(0)
    targets = (torch.rand(20_000, generator=random) < 0.2).long()
    evidence = separation * (torch.randn(20_000, generator=random) + separation * (targets - 0.5))
    logits = torch.stack([torch.zeros(20_000), evidence + np.log(0.2 / 0.8)], 1)  # Bayes's own
    answers = Classification(targets, 2, None).serving(logits, targets).applied(logits.numpy()).argmax(1)
    plain = logits.argmax(1).numpy()
    truth = targets.numpy()
    assert np.mean(plain == truth) - np.mean(answers == truth) < 0.017  # a square root loses 0.03 at 1
    assert answers[truth == 1].mean() > plain[truth == 1].mean() + 0.03
