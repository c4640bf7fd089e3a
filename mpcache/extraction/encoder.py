"""Running the backbone on a batch of pixels, and converting the features to the cache's storage type."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mpcache.allocator import keep_freed_memory
from mpcache.backbones.backbone import Backbone
from mpcache.cache.background_writer import Arriving
from mpcache.cache.layout import Layout, Part, block_array, block_part
from mpcache.devices import computing_in
from mpcache.errors import MpcacheError
from mpcache.extraction.cpu_streams import STREAMS, cpu_streams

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
        self._held = ExitStack()

    def __enter__(self) -> Self:
        if self.device.type == "cpu":
            self._map = self._held.enter_context(cpu_streams())
        return self

    def __exit__(self, *details: object) -> None:
        self._held.close()

    @torch.inference_mode()
    def start(self, pixels: np.ndarray, paths: Sequence[str], parts: list[Part]) -> Arriving:
        """Start computing these parts, and return a function that waits for them. Batches can overlap."""
        images, copied = torch.from_numpy(pixels), None
        if self.device.type == "cuda":
            computing = torch.cuda.current_stream(self.device)
            with torch.cuda.stream(self._upload):
                images = images.pin_memory().to(self.device, non_blocking=True)
            computing.wait_stream(self._upload)
            images.record_stream(computing)
            on_device = self._encode(images, parts)
            self._download.wait_stream(computing)
            with torch.cuda.stream(self._download):  # a non-blocking copy to the host lands in pinned memory
                stored = {name: values.to("cpu", non_blocking=True) for name, values in on_device.items()}
            for values in on_device.values():
                values.record_stream(self._download)
            copied = self._download.record_event()
        elif self.device.type == "cpu":  # always in halves, so that the features do not depend on the streams
            halves = list(self._map(partial(self._encode, parts=parts), images.chunk(STREAMS)))
            stored = {name: torch.cat([half[name] for half in halves]) for name in halves[0]}
        else:
            stored = {
                name: values.cpu() for name, values in self._encode(images.to(self.device), parts).items()
            }

        def arrive() -> dict[str, np.ndarray]:
            if copied is not None:
                copied.synchronize()
            self._require_storable(stored[PEAKS].numpy(), paths)
            return {name: stored[name].numpy() for part in parts for name in part.features}

        return arrive

    @torch.inference_mode()  # each stream has its own mode
    def _encode(self, images: Tensor, parts: list[Part]) -> dict[str, Tensor]:
        """Return the parts' arrays, and each image's largest values: overall, and in float16 arrays."""
        layout = self.layout
        numbers = [number for number in layout.block_numbers if block_part(number) in parts]
        with computing_in(layout.precision, self.device):
            outputs = self.backbone.block_outputs(images, numbers) if numbers else {}
            values = {block_array(number): output for number, output in outputs.items()}
            if layout.parts[0] in parts:  # when blocks are added to a cache, the later ones need not run
                last = max(numbers, default=0)
                features = self.backbone.forward_from(outputs[last], last) if last else self.backbone(images)
                values |= features._asdict()
        peaks = {name: array.abs().flatten(1).amax(dim=1).float() for name, array in values.items()}
        if layout.dtype == "int8" and "tokens" in values:
            scales = (values["tokens"].abs().amax(dim=2).float() / INT8_PEAK).clamp_min(torch.finfo().tiny)
            values |= {"scales": scales, "tokens": (values["tokens"].float() / scales.unsqueeze(2)).round()}
        stored = {
            name: values[name].to(getattr(torch, array.dtype.name)).contiguous()
            for name, array in layout.features.items()
            if name in values
        }
        overall = torch.stack(list(peaks.values())).amax(dim=0)
        halves = [peaks[name] for name, array in stored.items() if array.dtype == torch.float16]
        of_halves = torch.stack([torch.zeros_like(overall), *halves]).amax(dim=0)
        return stored | {PEAKS: torch.stack([overall, of_halves], dim=1)}

    def _require_storable(self, peaks: np.ndarray, paths: Sequence[str]) -> None:
        if not (finite := np.isfinite(peaks).all(axis=1)).all():
            cause = (
                "They overflow fp16: use --precision bf16 or fp32" if self.layout.precision == "fp16" else ""
            )
            raise MpcacheError(
                f"The features of {paths[finite.argmin()]} are not finite. "
                f"{cause or 'Check the weights of the backbone'}, and start again with --force."
            )
        if peaks[:, 1].max() > float(np.finfo(np.float16).max):
            raise MpcacheError(
                f"The tokens of {paths[int(peaks[:, 1].argmax())]} reach {peaks[:, 1].max():.3g}, which "
                f"overflows float16. Extract with --dtype float32{'' if self.layout.blocks else ' or int8'}, "
                "and --force."
            )
