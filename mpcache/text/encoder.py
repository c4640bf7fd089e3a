"""BERT or RoBERTa, with prompts. It runs the layers of the transformers library, but attends by itself."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
from mpcache.features import Features
from mpcache.specs import FeatureShape, Json, TextSpec
from mpcache.tuning.prompts.attention import AttentionPrompting, PromptedAttention
from mpcache.tuning.prompts.visual import VisualPrompts


class TextEncoder(nn.Module):
    """Prompts lie after [CLS] and get no position embedding. Every token may attend to them."""

    pretrained_cfg: ClassVar[Json] = {}  # it has no classifier

    def __init__(self, model: Any, separator_id: int) -> None:
        super().__init__()
        self.embeddings, self.layers, config = model.embeddings, model.encoder.layer, model.config
        self.width, self.heads = config.hidden_size, config.num_attention_heads
        self.first_position = 0 if config.model_type == "bert" else config.pad_token_id + 1
        self.separator_id = separator_id if config.type_vocab_size > 1 else -1  # RoBERTa has one segment
        self.add_prompts(0, False, AttentionPrompting(length=0))

    def add_prompts(self, length: int, is_deep: bool, prompting: AttentionPrompting) -> None:
        """Put `length` prompts before the first layer, or before each, and others in each attention."""
        self.prompts = VisualPrompts(length, [self.width] * (len(self.layers) if is_deep else 1), self.width)
        self.attentions = nn.ModuleList(
            PromptedAttention(prompting, self.heads, self.width // self.heads, 0) for _ in self.layers
        )

    def forward(self, ids: Tensor, mask: Tensor, only_first: bool = False) -> Tensor:
        """Return the last hidden states of the text's own tokens or, with `only_first`, of [CLS] alone."""
        states, count, last = self._embedded(ids), self.prompts.length, len(self.layers) - 1
        is_visible = torch.cat([mask.new_ones(mask.shape[0], count), mask], dim=1).bool()[:, None, None]
        for index, (layer, attention) in enumerate(zip(self.layers, self.attentions, strict=True)):
            if index < self.prompts.depth:
                states = torch.cat([states[:, :1], self.prompts(index, ids.shape[0]), states[:, 1:]], dim=1)
            own = layer.attention.self
            split = (
                part(states).unflatten(2, (self.heads, -1)).transpose(1, 2)
                for part in (own.query, own.key, own.value)
            )
            attended = attention(*split, is_visible).transpose(1, 2).flatten(2)
            # Outputs that nothing reads are dropped before the costly part of the layer.
            if only_first and index == last:
                attended, states = attended[:, :1], states[:, :1]
            elif count and (index + 1 < self.prompts.depth or index == last):
                attended, states = (
                    torch.cat([one[:, :1], one[:, 1 + count :]], dim=1) for one in (attended, states)
                )
            states = layer.attention.output(attended, states)
            states = layer.output(layer.intermediate(states), states)
        return states

    def _embedded(self, ids: Tensor) -> Tensor:
        """A pair's second text starts after the first separator, so segments need no input of their own."""
        is_separator, parts = (ids == self.separator_id).long(), self.embeddings
        segments = (is_separator.cumsum(dim=1) - is_separator).clamp(max=1)
        # Padding may run past the last position.
        positions = (torch.arange(ids.shape[1], device=ids.device) + self.first_position).clamp(
            max=len(parts.position_embeddings.weight) - 1
        )
        summed = (
            parts.word_embeddings(ids)
            + parts.token_type_embeddings(segments)
            + parts.position_embeddings(positions)
        )
        return parts.LayerNorm(summed)


class TextBackbone(Backbone):
    """Turns token ids and their mask, as [batch, 2, length], into Features that have only a summary."""

    def __init__(self, model: TextEncoder, spec: TextSpec) -> None:
        nn.Module.__init__(self)  # there are no pixels to normalise
        self.model, self.spec = model, spec
        self.requires_grad_(False).eval()

    def forward(self, inputs: Tensor) -> Features:
        first = self.model(inputs[:, 0], inputs[:, 1], only_first=True)
        return Features(first[:, 0], first[:, :0])

    def measure(self) -> FeatureShape:
        return FeatureShape(summary_width=self.model.width, tokens=0, token_width=self.model.width)
