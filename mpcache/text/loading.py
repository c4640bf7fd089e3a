"""Loading a text encoder and its tokenizer, or rebuilding the encoder from a run."""

import json
from typing import Any

import safetensors.torch

from mpcache.backbones import checkpoints, transformers_library
from mpcache.backbones.repository import Repository
from mpcache.errors import MpcacheError, import_extra
from mpcache.specs import TEXT_ARCHITECTURE, Json, TextSpec, Tokenising
from mpcache.text.encoder import TextBackbone, TextEncoder

MODEL_TYPES = ("bert", "roberta", "xlm-roberta")
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")


def load_text_backbone(
    name: str, max_length: int | None, columns: tuple[str, ...]
) -> tuple[TextBackbone, str]:
    """Return the backbone, and its tokenizer as JSON, set to truncate and to pad."""
    import_extra("transformers", "text", "Text")
    repository = Repository(name)
    config = repository.json("config.json")
    is_plain = (
        not config.get("is_decoder") and config.get("position_embedding_type", "absolute") == "absolute"
    )
    if config.get("model_type") not in MODEL_TYPES or not is_plain:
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
    return TextEncoder(
        transformers_library.library_model(arguments["config"], state, origin, "input_ids"),
        arguments["separator_id"],
    )


def _tokenizer(repository: Repository, config: Json) -> Any:
    if not any(map(repository.file, TOKENIZER_FILES)):  # the library would make an empty one
        raise MpcacheError(f"{repository.name} has no tokenizer. Save it there, beside the model.")
    with transformers_library.library(config["model_type"]) as transformers:
        return transformers.AutoTokenizer.from_pretrained(
            repository.name, revision=repository.revision, trust_remote_code=False
        )
