"""Running the backbone on a batch of pixels, and converting the features to the cache's storage type."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mpcache.allocator import keep_freed_memory
from mpcache.backbones.backbone import Backbone
from mpcache.cache.background_writer import Arriving
from mpcache.cache.layout import Layout
from mpcache.devices import computing_in
from mpcache.errors import MpcacheError

INT8_PEAK = 127
PEAKS = "peaks"


class Encoder:
    def __init__(self, backbone: Backbone, layout: Layout, device: torch.device) -> None:
        keep_freed_memory()
        self.backbone = backbone.to(device)
        self.layout = layout
        self.device = device
        if device.type == "cuda":
            self._upload, self._download = torch.cuda.Stream(device), torch.cuda.Stream(device)

    @torch.inference_mode()
    def start(self, pixels: np.ndarray, paths: Sequence[str]) -> Arriving:
        """Start encoding a batch, and return a function that waits for it. On CUDA, batches overlap."""
        images, copied = torch.from_numpy(pixels), None
        if self.device.type == "cuda":
            computing = torch.cuda.current_stream(self.device)
            with torch.cuda.stream(self._upload):
                images = images.pin_memory().to(self.device, non_blocking=True)
            computing.wait_stream(self._upload)
            images.record_stream(computing)
            on_device = self._encode(images)
            self._download.wait_stream(computing)
            with torch.cuda.stream(self._download):  # a non-blocking copy to the host lands in pinned memory
                stored = {name: values.to("cpu", non_blocking=True) for name, values in on_device.items()}
            for values in on_device.values():
                values.record_stream(self._download)
            copied = self._download.record_event()
        else:
            stored = {name: values.cpu() for name, values in self._encode(images.to(self.device)).items()}

        def arrive() -> dict[str, np.ndarray]:
            if copied is not None:
                copied.synchronize()
            self._require_storable(stored[PEAKS].numpy(), paths)
            return {name: stored[name].numpy() for name in self.layout.features}

        return arrive

    def _encode(self, images: Tensor) -> dict[str, Tensor]:
        with computing_in(self.layout.precision, self.device):
            summary, tokens = self.backbone(images)
        token_peaks = tokens.abs().amax(dim=2).float()
        stored = {
            "summary": summary.float().contiguous(),
            PEAKS: torch.stack([summary.abs().amax(dim=1).float(), token_peaks.amax(dim=1)], dim=1),
        }
        if self.layout.summary_only:
            return stored
        if self.layout.dtype == "int8":
            stored["scales"] = (token_peaks / INT8_PEAK).clamp_min(torch.finfo().tiny).contiguous()
            tokens = (tokens.float() / stored["scales"].unsqueeze(2)).round()
        stored["tokens"] = tokens.to(getattr(torch, self.layout.dtype)).contiguous()
        return stored

    def _require_storable(self, peaks: np.ndarray, paths: Sequence[str]) -> None:
        if not (finite := np.isfinite(peaks).all(axis=1)).all():
            cause = (
                "They overflow fp16: use --precision bf16 or fp32" if self.layout.precision == "fp16" else ""
            )
            raise MpcacheError(
                f"The features of {paths[finite.argmin()]} are not finite. "
                f"{cause or 'Check the weights of the backbone'}, and start again with --force."
            )
        is_half = self.layout.dtype == "float16" and not self.layout.summary_only
        if is_half and peaks[:, 1].max() > float(np.finfo(np.float16).max):
            raise MpcacheError(
                f"The tokens of {paths[int(peaks[:, 1].argmax())]} reach {peaks[:, 1].max():.3g}, which "
                "overflows float16. Extract with --dtype float32 or int8, and --force."
            )
