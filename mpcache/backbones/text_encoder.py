"""BERT or RoBERTa with prompts, and its loading. It runs the layers of the transformers library."""

import json
from typing import Any, ClassVar

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.backbones import checkpoints, transformers_library
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.checkpoints import Repository
from mpcache.backbones.prompts import AttentionPrompting, PromptedAttention, VisualPrompts
from mpcache.errors import MpcacheError, import_extra
from mpcache.features import Features
from mpcache.specs import TEXT_ARCHITECTURE, FeatureShape, Json, TextSpec, Tokenising

MODEL_TYPES = ("bert", "roberta", "xlm-roberta")
# These choose their kernels anew for each shape, so batches are padded to a few lengths.
PADDING_DEVICES = ("cuda", "mps")
LENGTH_STEP = 32
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")


class TextEncoder(nn.Module):
    """Prompts lie after [CLS] and get no position embedding. Every token may attend to them."""

    pretrained_cfg: ClassVar[Json] = {}  # it has no classifier

    def __init__(self, model: Any, separator_id: int) -> None:
        super().__init__()
        self.embeddings = model.embeddings
        self.layers = model.encoder.layer
        config = model.config
        self.width = config.hidden_size
        self.heads = config.num_attention_heads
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
        states = self._embedded(ids)
        count = self.prompts.length
        last = len(self.layers) - 1
        is_visible = torch.cat([mask.new_ones(mask.shape[0], count), mask], dim=1).bool()[:, None, None]
        for index, (layer, attention) in enumerate(zip(self.layers, self.attentions, strict=True)):
            if index < self.prompts.depth:
                states = torch.cat([states[:, :1], self.prompts(index, ids.shape[0]), states[:, 1:]], dim=1)
            linear = layer.attention.self
            projected = [linear.query(states), linear.key(states), linear.value(states)]
            split = [part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in projected]
            attended = attention(*split, is_visible).transpose(1, 2).flatten(2)
            # Outputs that nothing reads are dropped before the costly part of the layer.
            if only_first and index == last:
                attended = attended[:, :1]
                states = states[:, :1]
            elif count and (index + 1 < self.prompts.depth or index == last):
                attended = torch.cat([attended[:, :1], attended[:, 1 + count :]], dim=1)
                states = torch.cat([states[:, :1], states[:, 1 + count :]], dim=1)
            states = layer.attention.output(attended, states)
            states = layer.output(layer.intermediate(states), states)
        return states

    def _embedded(self, ids: Tensor) -> Tensor:
        """A pair's second text starts after the first separator, so segments need no input of their own."""
        is_separator = (ids == self.separator_id).long()
        parts = self.embeddings
        segments = (is_separator.cumsum(dim=1) - is_separator).clamp(max=1)
        positions = torch.arange(ids.shape[1], device=ids.device) + self.first_position
        positions = positions.clamp(max=len(parts.position_embeddings.weight) - 1)  # padding may run past it
        summed = parts.word_embeddings(ids) + parts.token_type_embeddings(segments)
        return parts.LayerNorm(summed + parts.position_embeddings(positions))


class TextBackbone(Backbone):
    """Turns token ids and their mask, as [batch, 2, length], into Features that have only a summary."""

    def __init__(self, model: TextEncoder, spec: TextSpec) -> None:
        nn.Module.__init__(self)  # there are no pixels to normalise
        self.model = model
        self.spec = spec
        self.requires_grad_(False).eval()

    def forward(self, inputs: Tensor) -> Features:
        if inputs.device.type in PADDING_DEVICES:
            inputs = F.pad(inputs, (0, -inputs.shape[2] % LENGTH_STEP))
        first = self.model(inputs[:, 0], inputs[:, 1], only_first=True)
        return Features(first[:, 0], first[:, :0])

    def measure(self) -> FeatureShape:
        return FeatureShape(summary_width=self.model.width, tokens=0, token_width=self.model.width)


def load_text_backbone(
    name: str, max_length: int | None, columns: tuple[str, ...]
) -> tuple[TextBackbone, str]:
    """Return the backbone, and its tokenizer as JSON, set to truncate and to pad."""
    import_extra("transformers", "text", "Text")
    repository = Repository(name)
    config = repository.json("config.json")
    is_absolute = config.get("position_embedding_type", "absolute") == "absolute"
    if config.get("model_type") not in MODEL_TYPES or config.get("is_decoder") or not is_absolute:
        raise MpcacheError(
            f"Text needs a plain BERT or RoBERTa encoder, and {name} is of type {config.get('model_type')!r}."
        )
    tokenizer = _tokenizer(repository, config)
    if tokenizer.pad_token_id is None or tokenizer.sep_token_id is None:
        raise MpcacheError(f"The tokenizer of {name} does not name its padding and separator tokens.")
    arguments = {
        "config": transformers_library.complete_config(config),
        "separator_id": tokenizer.sep_token_id,
    }
    encoder = _encoder(arguments, repository.weights(), name)
    most = len(encoder.embeddings.position_embeddings.weight) - encoder.first_position
    max_length = max_length or most
    if max_length > most:
        raise MpcacheError(f"{name} reads at most {most} tokens. Give a --max-length up to that.")
    if len(tokenizer) > len(encoder.embeddings.word_embeddings.weight):
        raise MpcacheError(f"The tokenizer of {name} has more tokens than its model.")
    spec = TextSpec(
        name=name,
        origin="file" if repository.is_local else "transformers",
        revision=repository.revision,
        architecture=TEXT_ARCHITECTURE,
        arguments=json.loads(json.dumps(arguments)),
        weights_hash=checkpoints.hash_state(encoder.state_dict()),
        preprocessing=Tokenising(max_length=max_length, columns=columns),
    )
    backend = tokenizer.backend_tokenizer
    backend.enable_truncation(max_length)
    backend.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    return TextBackbone(encoder, spec), backend.to_str()


def restore_text_backbone(spec: TextSpec, embedded: bytes | None) -> TextBackbone:
    import_extra("transformers", "text", "Text")
    if embedded is None:
        encoder = _encoder(spec.arguments, Repository(spec.name, spec.revision).weights(), spec.name)
    else:
        encoder = _encoder(spec.arguments, None, spec.name)
        checkpoints.load_strictly(encoder, safetensors.torch.load(embedded), "the stored copy", spec.name)
    if checkpoints.hash_state(encoder.state_dict()) != spec.weights_hash:
        raise MpcacheError(
            f"The weights now published as {spec.name} are not those that the run was trained on."
        )
    return TextBackbone(encoder, spec)


def _encoder(arguments: Json, state: checkpoints.State | None, origin: str) -> TextEncoder:
    model = transformers_library.library_model(arguments["config"], state, origin, "input_ids")
    return TextEncoder(model, arguments["separator_id"])


def _tokenizer(repository: Repository, config: Json) -> Any:
    if not repository.first_file(TOKENIZER_FILES):  # the library would make an empty one
        raise MpcacheError(f"{repository.name} has no tokenizer. Save it there, beside the model.")
    with transformers_library.library(config["model_type"]) as transformers:
        return transformers.AutoTokenizer.from_pretrained(
            repository.name, revision=repository.revision, trust_remote_code=False
        )
