"""The encoder against the transformers library, and its prompts against a literal implementation."""

import numpy as np
import pytest
import torch
import transformers

from benchmarks.tiny_text import LAYERS, WIDTH
from mpcache.backbones.text_encoder import load_text_backbone
from mpcache.data.tokenising import Tokenised
from mpcache.tuning.tuned import Tuned, tuning_named
from mpcache.tuning.tuning import Start

SINGLES = [("a cat",), ("the quick brown fox jumps over the lazy dog",), ("b",)]
PAIRS = [("a cat", "is it an animal"), ("the quick brown fox", "no")]
TUNINGS = [
    ("e2vpt", {"prompts": 3, "kv_prompts": 2}, LAYERS * WIDTH * (3 + 2)),
    ("e2vpt", {"prompts": 3, "kv_prompts": 2, "kv_strategy": "A", "kv_place": "after"}, LAYERS * WIDTH * 5),
    ("vpt-deep", {"prompts": 3}, LAYERS * WIDTH * 3),
    ("prompt-tuning", {"prompts": 7}, WIDTH * 7),
    ("p-tuning-v2", {"kv_prompts": 4}, 2 * LAYERS * 4 * WIDTH),
]


def loaded(name, texts):
    backbone, tokenizer = load_text_backbone(str(name), 64, ("text",))
    return backbone, torch.from_numpy(Tokenised(tokenizer, texts).batch(np.arange(len(texts))))


@pytest.mark.parametrize("texts", [SINGLES, PAIRS])
@pytest.mark.parametrize(
    "name",
    ["bert", "roberta", pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=pytest.mark.pretrained)],
)
def test_without_prompts_the_hidden_states_are_the_librarys(name, texts, request):
    name = name if "/" in name else request.getfixturevalue(name)
    backbone, inputs = loaded(name, texts)
    Tuned(backbone, tuning_named("e2vpt", {"prompts": 0, "kv_prompts": 0}), Start.FRESH)
    theirs = transformers.AutoTokenizer.from_pretrained(name)(
        *map(list, zip(*texts, strict=True)), padding=True, return_tensors="pt"
    )
    assert torch.equal(inputs, torch.stack([theirs["input_ids"], theirs["attention_mask"]], dim=1))
    wanted = transformers.AutoModel.from_pretrained(name)(**theirs).last_hidden_state.detach()
    is_token = inputs[:, 1].bool()
    np.testing.assert_allclose(backbone.model(*inputs.unbind(1))[is_token], wanted[is_token], atol=1e-5)
    np.testing.assert_allclose(backbone(inputs).summary, wanted[:, 0], atol=1e-5)


@pytest.mark.parametrize(("name", "options", "count"), TUNINGS)
@torch.no_grad()
def test_parameters_are_counted_as_in_the_papers_and_padding_changes_nothing(bert, name, options, count):
    backbone, inputs = loaded(bert, SINGLES)
    plain = backbone(inputs).summary
    tuned = Tuned(backbone, tuning_named(name, options), Start.FRESH)
    assert sum(values.numel() for values in tuned.parameters() if values.requires_grad) == count
    together = tuned(inputs).summary
    assert (together - plain).abs().max() > 0.01
    for text, wanted in zip(inputs, together, strict=True):
        np.testing.assert_allclose(tuned(text[None, :, : text[1].sum()]).summary[0], wanted, atol=1e-5)


@pytest.mark.parametrize(("name", "options"), [TUNINGS[0][:2], TUNINGS[3][:2]])
@torch.no_grad()
def test_prompts_follow_the_literal_definition(bert, name, options):
    backbone, inputs = loaded(bert, SINGLES[1:2])
    found, encoder = Tuned(backbone, tuning_named(name, options), Start.FRESH)(inputs).summary, backbone.model
    states = encoder.embeddings(inputs[:, 0])[0]
    for index, layer in enumerate(encoder.layers):
        if index < len(encoder.prompts.tokens):
            states = torch.cat(
                [states[:1], encoder.prompts.tokens[index], states[1 + options["prompts"] * bool(index) :]]
            )
        own, heads, shared = layer.attention.self, [], encoder.attentions[index].keys
        for head, parts in enumerate(
            zip(*(one(states).chunk(4, 1) for one in (own.query, own.key, own.value)), strict=True)
        ):
            key, value = (part if shared is None else torch.cat([shared[head], part]) for part in parts[1:])
            heads.append((parts[0] @ key.T / (WIDTH / 4) ** 0.5).softmax(1) @ value)
        states = layer.attention.output(torch.cat(heads, 1), states)
        states = layer.output(layer.intermediate(states), states)
    np.testing.assert_allclose(found[0], states[0], atol=1e-5)
