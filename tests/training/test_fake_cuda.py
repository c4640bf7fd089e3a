"""The CUDA paths without a GPU. Fake tensors have a device and a shape but no values.

These tests find mixed devices and wrong shapes, never wrong values. Backward passes need a CUDA context,
so they run on the meta device.
"""

from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mpcache
from mpcache import MpcacheError
from mpcache.backbones import text_encoder
from mpcache.backbones.loading import load_backbone
from mpcache.cache.reader import Cache
from mpcache.config.inputs import BackboneConfig
from mpcache.config.training import OptimisationConfig
from mpcache.data.tokenising import Tokenised
from mpcache.features import BlockOutput, Features
from mpcache.heads import HEADS
from mpcache.heads.building import build_head
from mpcache.heads.objectives import OBJECTIVES
from mpcache.runtime import devices
from mpcache.runtime.ranks import Ranks
from mpcache.specs import FeatureShape
from mpcache.tasks import TASKS
from mpcache.training import pruning, token_stores
from mpcache.training.cached_split import CachedSplit, cached_inputs
from mpcache.training.network import Network, trainable
from mpcache.training.optimiser import Optimiser
from mpcache.tuning import TUNINGS
from mpcache.tuning.tuned import Tuned
from mpcache.tuning.tuning import Start

GPU, META = torch.device("cuda", 0), torch.device("meta")
SHAPE = FeatureShape(summary_width=24, tokens=9, token_width=16)


@contextmanager
def faking(device):
    no_autocast = mock.patch("torch.is_autocast_enabled", return_value=False)  # it does not know meta
    with FakeTensorMode(allow_non_fake_inputs=True) if device == GPU else no_autocast:
        yield


def moved(module, device):
    """As `module.to(device)`: parameters and buffers move, and any other tensor stays behind."""
    for part in module.modules():
        for name, values in part.named_parameters(recurse=False):
            copy = torch.empty(values.shape, device=device)
            setattr(part, name, torch.nn.Parameter(copy, values.requires_grad))
        for name, values in part.named_buffers(recurse=False):
            setattr(part, name, torch.empty(values.shape, dtype=values.dtype, device=device))
    return module


def targets_for(task, device):
    if task == "classification":
        return torch.arange(4, device=device) % 3
    return torch.eye(4, 3, device=device)


def on(device, values):
    return {name: v.to(device) if isinstance(v, torch.Tensor) else v for name, v in values.items()}


def take_a_step(model, inputs, objective, targets):
    loss = objective.losses(model.train()(inputs), targets, 0.1).sum()
    assert loss.device == targets.device
    if targets.device == META:
        loss.backward()
        assert any(values.grad is not None for values in trainable(model).values())


def test_a_tensor_left_on_the_cpu_is_caught():
    head = build_head("gap", SHAPE, 3, {})
    with faking(GPU), pytest.raises(RuntimeError, match=r"[Dd]evice"):
        head(Features(torch.empty(4, 24, device=GPU), torch.empty(4, 9, 16, device=GPU)))


@pytest.mark.parametrize("device", [GPU, META], ids=str)
@pytest.mark.parametrize(
    ("name", "task"), [(name, task) for name, kind in HEADS.items() for task in kind.tasks]
)
def test_every_head(name, task, device):
    head, objective = (
        build_head(name, SHAPE, 3, {}),
        OBJECTIVES[TASKS[task]](targets_for(task, "cpu"), 3, True),
    )
    if name == "knn":
        examples = {
            "examples": torch.ones(5, 24),
            "labels": torch.arange(5) % 3,
            "neighbours": torch.tensor([2]),
        }
        head.load_state_dict(head.state_dict() | examples)
    with faking(device):
        vars(objective).update(on(device, vars(objective)))
        features = Features(torch.empty(4, 24, device=device), torch.empty(4, 9, 16, device=device))
        assert moved(head, device).eval()(features).shape == (4, 3)
        if head.is_trainable:
            take_a_step(head, features, objective, targets_for(task, device))


@pytest.mark.parametrize(
    ("family", "tuning"),
    [
        (family, name)
        for family in tiny.TUNABLE
        for name, kind in TUNINGS.items()
        if kind.families is None or family[:3] in (one[:3].lower() for one in kind.families)
    ],
)
def test_every_tuning(family, tuning):
    name, arguments, side = tiny.TUNABLE[family]
    options = {"side_backbone": "test_resnet"} if tuning == "sidetune" else {}
    backbone = load_backbone(
        BackboneConfig(backbone=name, weights="none", backbone_args=arguments, img_size=side)
    )
    shape = backbone.measure()
    tuned = Tuned(backbone, TUNINGS[tuning](**options), Start.FRESH)
    network = Network(tuned, build_head("mp", shape, 3, {"width": 32}))
    objective = OBJECTIVES[TASKS["classification"]](torch.arange(3), 3, False)
    for device in (META, GPU):
        with faking(device):
            images = torch.empty(4, side, side, 3, dtype=torch.uint8, device=device)
            take_a_step(moved(network, device), images, objective, targets_for("classification", device))


@pytest.mark.parametrize("family", ["vit", "eva"])
def test_a_tuning_from_a_sample_of_a_cached_block(family):
    backbone = load_backbone(BackboneConfig.build(tiny.tunable(family)))
    shape, prefix = backbone.measure(), backbone.blocks.prefix
    network = Network(
        Tuned(backbone, TUNINGS["lora"](), Start.FRESH, 1), build_head("mp", shape, 3, {"width": 32})
    )
    objective = OBJECTIVES[TASKS["classification"]](torch.arange(3), 3, False)
    for device in (META, GPU):
        with faking(device):
            patches = torch.zeros(4, 2, dtype=torch.long, device=device)
            inputs = BlockOutput(torch.empty(4, prefix + 2, 16, device=device), patches)
            take_a_step(moved(network, device), inputs, objective, targets_for("classification", device))


@pytest.mark.parametrize("scales_loss", [False, True])
@pytest.mark.parametrize("name", ["adamw", "sgd", "lars"])
def test_every_optimiser(name, scales_loss):
    """A value read in Python would raise here, as it would while a CUDA graph is captured."""
    head, config = build_head("mp", SHAPE, 3, {}), OptimisationConfig(optimiser=name, ema=0.9)
    with faking(GPU):
        parameters = trainable(moved(head, GPU))
        optimiser = Optimiser(parameters, config, 0.05, scales_loss)
        for values in parameters.values():
            values.grad = torch.ones_like(values)
        kernel = "adamw" if name == "adamw" else "sgd"
        with mock.patch(f"mpcache.training.optimiser.{kernel}") as fused:  # it has no fake form
            optimiser.update()
    handed_over = [v for call in fused.call_args_list for v in tree_leaves(tuple(call)) if torch.is_tensor(v)]
    assert handed_over
    assert {values.device for values in (*optimiser.state().values(), *handed_over)} == {GPU}
    assert all(values.grad is None for values in parameters.values())


class InThisThread:
    """An executor for fake tensors, whose mode does not reach other threads."""

    def __init__(self, _workers): ...
    def __enter__(self):
        return self

    def __exit__(self, *_): ...
    def submit(self, work, *arguments):
        return mock.Mock(result=mock.Mock(return_value=work(*arguments)))


@pytest.fixture
def stand_ins(monkeypatch):
    """For what needs a driver: streams, pinned memory and generators."""
    allocate, randint, streams = token_stores._allocate, torch.randint, mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "Stream", streams)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    for name in ("set_device", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch, "Generator", mock.Mock())
    monkeypatch.setattr(torch, "randint", lambda *sizes, generator, **options: randint(*sizes, **options))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda values: values)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda values, stream: None)
    monkeypatch.setattr(
        torch.Tensor, "numpy", lambda v: np.empty(v.shape, str(v.dtype).removeprefix("torch."))
    )
    monkeypatch.setattr(token_stores, "_allocate", lambda *arguments: allocate(*arguments[:4]))
    monkeypatch.setattr(token_stores, "ThreadPoolExecutor", InThisThread)
    monkeypatch.setattr(token_stores, "token_budget", lambda device: 2**30)
    return streams


@pytest.fixture(scope="module", params=["float16", "int8"])
def stored(request, images, tmp_path_factory):
    path = tmp_path_factory.mktemp("fake") / "c.h5"
    mpcache.extract(images, path, dtype=request.param, blocks=1, **tiny.DEEP)
    return Cache(path)


@pytest.mark.parametrize("store", ["mapped", "resident", "streamed"])
def test_every_token_store(store, stored, stand_ins, monkeypatch):
    if store == "mapped":  # the store of Apple's GPUs, whose picks come back from the device
        monkeypatch.setattr(
            token_stores, "Resident", lambda c, arrays, rows, d, size: token_stores.Mapped(c, d)
        )
        monkeypatch.setattr(torch.Tensor, "numpy", lambda values: np.zeros(values.shape, int))
    limit = 60_000 if store == "streamed" else None
    with faking(GPU):
        split = CachedSplit(
            stored, stored.catalog.dataset.items, GPU, Ranks(), with_tokens=True, max_bytes=limit
        )
        shuffled, in_order = list(split.shuffled(8, 5, np.random.default_rng(0))), list(split.in_order())
    assert split.is_streamed == (store == "streamed")
    assert {values.device for values in tree_leaves(shuffled + in_order)} == {GPU}
    assert [batch.inputs.tokens.shape for batch in shuffled] == [(8, 5, 64)] * 8
    assert sum(len(batch.targets) for batch in in_order) == 63
    # Graphs are captured on streams of the default priority, whose pool the copies must stay out of.
    assert all(call.kwargs["priority"] < 0 for call in stand_ins.call_args_list)


@pytest.mark.parametrize("reading", [{"blocks": [1, 3]}, {"from_block": 1}], ids=str)
def test_batches_of_middle_blocks(reading, stored, stand_ins, monkeypatch):
    inputs = cached_inputs(stored, **reading)
    monkeypatch.setattr(
        inputs, "summaries", lambda rows: torch.empty(len(rows), 0)
    )  # the host computes these
    with faking(GPU):
        split = CachedSplit(
            stored, stored.catalog.dataset.items, GPU, Ranks(), with_tokens=True, inputs=inputs
        )
        batches = [*split.shuffled(8, 5, np.random.default_rng(0)), *split.in_order()]
    assert {values.device for values in tree_leaves(batches)} == {GPU}


def test_memory_that_torch_has_cached_counts_as_free(monkeypatch):
    for name, value in {"mem_get_info": (100, 1000), "memory_reserved": 900, "memory_allocated": 200}.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    assert token_stores.token_budget(GPU) == 800 - 0.4 * 1000


def test_every_split_together_leaves_a_tuning_its_memory(monkeypatch):
    total = free = 80 * 2**30
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda device: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, total))
    for _ in ("train", "val", "test"):
        free -= token_stores.token_budget(GPU)
    assert 0.38 < free / total < 0.4


@pytest.mark.parametrize(
    ("major", "fits", "precision"),
    [(9, True, "fp16"), (9, False, "bf16"), (7, False, "fp32"), (6, True, "fp32")],
)
def test_extraction_on_a_gpu_prefers_fp16_unless_it_overflows(major, fits, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    backbone = load_backbone(BackboneConfig.build(tiny.BACKBONE))
    backbone.model.blocks[0].mlp.fc1.bias.data[0] = 0 if fits else 50_000
    assert devices.extraction_precision("auto", GPU, backbone.fits_float16) == precision


def test_a_ranks_own_cuda_error_is_not_blamed_on_another():
    with pytest.raises(RuntimeError, match="illegal memory"), Ranks(count=2).together():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


def test_texts_are_padded_to_few_lengths_with_the_same_features(roberta, monkeypatch):
    backbone, tokenizer = text_encoder.load_text_backbone(str(roberta), None, ("text",))
    inputs = torch.from_numpy(Tokenised(tokenizer, [("a b c",), ("d " * 20,)]).batch([0, 1]))
    wanted = backbone(inputs).summary
    lengths = []
    backbone.model.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    monkeypatch.setattr(text_encoder, "PADDING_DEVICES", ["cpu"])
    assert tiny.relative_error(backbone(inputs).summary, wanted) < 1e-5
    assert inputs.shape[2] < lengths[0] == 64


def test_a_gpu_without_kernels_is_passed_over_or_refused(monkeypatch, caplog):
    for name, value in {
        "is_available": True,
        "device_count": 1,
        "set_device": None,
        "get_device_name": "P100",
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=value))
    fault = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=fault))
    assert devices.resolve_device("auto").type == "cpu"
    assert "no kernels for P100" in caplog.text
    with pytest.raises(MpcacheError, match="no kernels for P100"):
        devices.resolve_device("cuda")


def test_pruning_makes_no_float64_tensor_which_mps_lacks(images, shortcuts, monkeypatch):
    class WithoutFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            assert all(getattr(values, "dtype", None) != torch.float64 for values in tree_leaves(result))
            return result

    search = pruning.PruningSearch.run

    def searching(*arguments):
        with WithoutFloat64():
            return search(*arguments)

    monkeypatch.setattr(pruning.PruningSearch, "run", searching)
    result = mpcache.probe(
        images, head="linear", tune="e2vpt", prune_tokens=0.5, epochs=1, **tiny.tunable("vit")
    )
    assert result["pruning"]["share"] == 0.5


def test_attention_never_has_a_mask_as_its_only_trained_input(images, shortcuts, monkeypatch):
    attention, seen = torch.nn.functional.scaled_dot_product_attention, []

    def watched(query, key, value, attn_mask=None, **options):
        if attn_mask is not None and attn_mask.requires_grad:
            seen.append(query.requires_grad or key.requires_grad or value.requires_grad)
        return attention(query, key, value, attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    mpcache.probe(
        images, head="linear", tune="e2vpt", prompts=0, kv_strategy="B", epochs=1, **tiny.tunable("vit")
    )
    assert seen
    assert all(seen)
