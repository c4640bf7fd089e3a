"""A model's files, in a local folder or on the Hugging Face Hub."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from mpcache.backbones.checkpoints import State, read_checkpoint, usual_state
from mpcache.errors import DISK_ERRORS, MpcacheError
from mpcache.specs import Json

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


class DownloadError(MpcacheError):
    def __init__(self, message: str, is_offline: bool = False) -> None:
        super().__init__(message)
        self.is_offline = is_offline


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
        except Exception as error:  # the Hub's client, its HTTP library and Xet share no base class
            if isinstance(error, OSError) and error.errno in DISK_ERRORS:
                raise
            raise DownloadError(
                f"{self.name} is not a folder here, and its {filename} cannot be fetched from the Hugging "
                f"Face Hub ({type(error).__name__}). Check the name and the connection, and run the command "
                "again; for a private model, set HF_TOKEN.",
                is_offline=isinstance(error, LocalEntryNotFoundError),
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

    def image_processor(self) -> Json:
        """Return its settings. A processor of both images and text saves them inside its own."""
        if not self.file("preprocessor_config.json") and self.file("processor_config.json"):
            return self.json("processor_config.json").get("image_processor") or {}
        return self.json("preprocessor_config.json")

    def weights(self) -> State:
        path = self._weights_file()
        if path.suffix != ".json":
            return usual_state(read_checkpoint(path))
        state: State = {}
        for shard in sorted(set(self.json(path.name)["weight_map"].values())):
            state |= usual_state(read_checkpoint(self.file(shard) or Path(self.name, shard)))
        return state

    def _weights_file(self) -> Path:
        unreachable = None
        for filename in WEIGHT_FILES:
            try:
                if path := self.file(filename):
                    return path
            except DownloadError as error:
                if not error.is_offline:
                    raise
                unreachable = unreachable or error  # the Hub's local cache may hold one of the others
        raise unreachable or MpcacheError(f"{self.name} has no weights: none of {', '.join(WEIGHT_FILES)}.")
