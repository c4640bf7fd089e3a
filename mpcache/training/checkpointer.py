"""Checkpoints of live training, saved each epoch in a folder beside the run until the run is written."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from mpcache.errors import MpcacheError
from mpcache.runs.run import unfinished_folder
from mpcache.runtime import files
from mpcache.runtime.outputs import foreign_files, refuse_to_delete
from mpcache.runtime.ranks import Ranks
from mpcache.specs import Json, differences

SETTINGS = "mpcache-settings.json"
STAGE_FILE = re.compile(r"(training|retraining|refit|scores)(-[^/]+)?\.safetensors")


class Checkpointer:
    """Saves and restores the stages of one training. Only the first rank touches the folder."""

    def __init__(self, run: Path, ranks: Ranks, force: bool) -> None:
        self.path = unfinished_folder(run)
        self.ranks = ranks
        self.force = force
        self.settings: Json = {}

    def claim(self, settings: Json) -> None:
        """Keep checkpoints whose settings match, even with --force. Discard others only with --force."""
        self.settings = json.loads(json.dumps(settings))
        self.ranks.on_first(self._claim)

    def stage(self, name: str) -> "Checkpoint":
        return Checkpoint(self, self.path / f"{name}.safetensors")

    def saved_epochs(self) -> int:
        facts = self.stage("training").load_into({})
        return facts["epochs"] if facts else 0

    def remove(self) -> None:
        if self.settings:
            self.ranks.on_first(self._remove_own_files)

    def damaged(self, cause: Exception) -> MpcacheError:
        return MpcacheError(f"{self.path} is damaged ({cause}). Remove it to start again.")

    def _claim(self) -> None:
        if not self.path.exists():
            return
        if not (self.path / SETTINGS).is_file():
            raise MpcacheError(f"{self.path} is in the way. Move it, or choose another output with -o.")
        try:
            saved = json.loads((self.path / SETTINGS).read_bytes())
        except ValueError as error:
            raise self.damaged(error) from None
        differing = differences(saved, self.settings)
        if saved.get("data") != self.settings["data"] and not self.force:
            raise MpcacheError(
                f"{self.path} holds a training on other images, labels or splits. Put them back to finish "
                "it, choose another output with -o, or discard it with --force."
            )
        if differing and not self.force:
            raise MpcacheError(
                f"{self.path} holds a training with other settings: its {'; '.join(differing[:5])}. Repeat "
                "that command to finish it, choose another output with -o, or discard it with --force."
            )
        if differing:
            refuse_to_delete(self.path, foreign_files(self.path, _is_saved_state))
            files.remove(self.path)

    def _remove_own_files(self) -> None:
        if not foreign_files(self.path, _is_saved_state):
            files.remove(self.path)
            return
        for entry in self.path.iterdir():
            if _is_saved_state(entry.name):
                entry.unlink()


def is_only_checkpoints(folder: Path) -> bool:
    return (folder / SETTINGS).is_file() and not foreign_files(folder, _is_saved_state)


def _is_saved_state(name: str) -> bool:
    return name == SETTINGS or bool(STAGE_FILE.fullmatch(name))


@dataclass(frozen=True)
class Checkpoint:
    folder: Checkpointer
    path: Path

    def save(self, tensors: dict[str, Tensor], facts: Json) -> None:
        self.folder.ranks.on_first(lambda: self._write(tensors, facts))

    @torch.no_grad()
    def load_into(self, tensors: dict[str, Tensor]) -> Json | None:
        """Load the checkpoint into `tensors` and return its facts, or None if nothing was saved."""
        facts = self.folder.ranks.on_first(lambda: self._read_into(tensors))
        if facts is not None:
            self.folder.ranks.copy_from_first(list(tensors.values()))
        return facts

    def _write(self, tensors: dict[str, Tensor], facts: Json) -> None:
        if not self.folder.path.exists():
            with files.scratch_beside(self.folder.path) as scratch:
                scratch.mkdir()
                (scratch / SETTINGS).write_text(json.dumps(self.folder.settings, indent=2))
                files.publish(scratch, self.folder.path)
        on_host = {name: values.detach().cpu().contiguous() for name, values in tensors.items()}
        files.write_whole(self.path, safetensors.torch.save(on_host, {"facts": json.dumps(facts)}))

    def _read_into(self, tensors: dict[str, Tensor]) -> Json | None:
        if not self.path.exists():
            return None
        try:
            with safetensors.safe_open(self.path, "pt") as saved:
                for name, values in tensors.items():
                    values.copy_(saved.get_tensor(name))
                return json.loads(saved.metadata()["facts"])
        except (safetensors.SafetensorError, ValueError) as error:
            raise self.folder.damaged(error) from None
