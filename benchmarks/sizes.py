"""How much work each benchmark does: the full measurement, the GPU check's, or a toy one for the tests."""

from dataclasses import dataclass, replace

from mpcache.specs import DEFAULT_BACKBONE, FeatureShape, Json

TINY_BACKBONE: Json = {
    "backbone": "test_vit",
    "weights": "none",
    "img_size": 32,
    "backbone_args": {"depth": 2},
}
RANDOM_VIT_B: Json = {"backbone": "vit_base_patch16_224", "weights": "none"}
RANDOM_DINOV2: Json = {"backbone": "vit_small_patch14_dinov2", "weights": "none"}


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Backbones are given as arguments of `mpcache.extract`."""

    repeats: int
    made_up_images: int | None  # the dataset without --data; None takes the demo's digits
    backbone: Json  # of the cache that is probed and exported
    middle_block: int  # of that backbone
    large_backbone: Json  # of live training
    extraction_backbone: Json
    extraction_batches: int
    pipeline_images: int
    large_photos: int
    plain_epochs: int
    noise_images: int
    noise_shape: FeatureShape  # the large backbone's
    cached_epochs: int
    long_epochs: int | None
    live_steps: int
    live_batch: int
    tuning_batch: int
    tuning_steps: int
    served_images: int
    scaling_images: tuple[int, ...]
    scaling_formats: int
    many_rows: tuple[int, ...]


ON_CPU = Sizes(
    repeats=3,
    made_up_images=None,
    backbone={"backbone": DEFAULT_BACKBONE},
    middle_block=8,
    large_backbone=RANDOM_VIT_B,
    extraction_backbone={"backbone": DEFAULT_BACKBONE},
    extraction_batches=9,
    pipeline_images=10_240,
    large_photos=4,
    plain_epochs=20,
    noise_images=6000,
    noise_shape=FeatureShape(summary_width=768, tokens=196, token_width=768),
    cached_epochs=1,
    long_epochs=None,
    live_steps=1,
    live_batch=64,
    tuning_batch=16,
    tuning_steps=2,
    served_images=16,
    scaling_images=(10_000, 100_000),
    scaling_formats=2,
    many_rows=(100_000, 1_000_000),
)
ON_GPU = replace(
    ON_CPU,
    extraction_backbone=RANDOM_VIT_B,
    extraction_batches=200,
    cached_epochs=20,
    long_epochs=100,
    live_steps=20,
    tuning_batch=64,
    tuning_steps=20,
    served_images=320,
)
GPU_CHECK = replace(
    ON_GPU,
    repeats=1,
    made_up_images=1500,
    backbone=RANDOM_DINOV2,
    extraction_batches=30,
    large_photos=1,
    live_steps=10,
    tuning_steps=10,
    served_images=64,
    scaling_images=(2000,),
    scaling_formats=1,
)
QUICK = Sizes(
    repeats=1,
    made_up_images=100,
    backbone=TINY_BACKBONE,
    middle_block=1,
    large_backbone=TINY_BACKBONE,
    extraction_backbone=TINY_BACKBONE,
    extraction_batches=3,
    pipeline_images=10,
    large_photos=1,
    plain_epochs=1,
    noise_images=200,
    noise_shape=FeatureShape(summary_width=64, tokens=4, token_width=64),
    cached_epochs=1,
    long_epochs=1,
    live_steps=1,
    live_batch=4,
    tuning_batch=4,
    tuning_steps=1,
    served_images=2,
    scaling_images=(20,),
    many_rows=(200,),
    scaling_formats=1,
)
SIZES = {"cpu": ON_CPU, "gpu": ON_GPU, "gpu-check": GPU_CHECK, "quick": QUICK}
