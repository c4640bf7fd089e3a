"""A model's files, in a local folder or on the Hugging Face Hub."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from mpcache.backbones.checkpoints import State, read_checkpoint
from mpcache.errors import MpcacheError
from mpcache.specs import Json

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


class Repository:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        # A recorded revision means the Hub, even if a folder of the same name lies here.
        self.is_local = revision is None and Path(name).is_dir()

    def file(self, filename: str) -> Path | None:
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        try:
            path = Path(hf_hub_download(self.name, filename, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise MpcacheError(
                f"{self.name} is not a folder here, and its {filename} cannot be fetched from the Hugging "
                f"Face Hub ({type(error).__name__}). Check the name and the connection; for a private "
                "model, set HF_TOKEN."
            ) from None
        self.revision = self.revision or path.parent.name  # the Hub's cache names the folder by commit
        return path

    def json(self, filename: str) -> Json:
        path = self.file(filename)
        if path is None:
            raise MpcacheError(
                f"{self.name} has no {filename}. Save the model and its image processor there."
            )
        try:
            return dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise MpcacheError(f"{path} is not a JSON object: {error}.") from None

    def weights(self) -> State:
        for filename in WEIGHT_FILES:
            if path := self.file(filename):
                if path.suffix != ".json":
                    return read_checkpoint(path)
                state: State = {}
                for shard in sorted(set(self.json(filename)["weight_map"].values())):
                    state |= read_checkpoint(self.file(shard) or Path(self.name, shard))
                return state
        raise MpcacheError(f"{self.name} has no weights: none of {', '.join(WEIGHT_FILES)}.")
