"""Images → cache."""

from pathlib import Path
from typing import Any, Unpack

from mpcache.api.keywords import FeatureKeywords, spelled_out
from mpcache.config.inputs import FIXED_BY_EXTRACT, BackboneConfig
from mpcache.config.jobs import ExtractConfig
from mpcache.config.recipes import apply_recipe
from mpcache.config.setting import given_values
from mpcache.errors import MpcacheError, flag
from mpcache.extraction.extractor import Template, start_extraction
from mpcache.papers.benchmarks import open_images
from mpcache.runtime.files import StrPath, named_after
from mpcache.runtime.isolation import isolated
from mpcache.specs import Json
from mpcache.study.probe_settings import is_head_or_tuning


@isolated
@spelled_out
def extract(
    source: Any,
    output: StrPath | None = None,
    *,
    recipe: StrPath | None = None,
    like: StrPath | None = None,
    seed: int | None = None,
    dtype: str | None = None,
    summary_only: bool | None = None,
    unlabelled: bool | None = None,
    views: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    strict: bool = False,
    force: bool = False,
    **settings: Unpack[FeatureKeywords],
) -> Json:
    """Run a frozen backbone over class folders or a label table, and cache its features.

    On an existing cache this computes only the images that it lacks, and arguments that are left out keep
    the cache's values. A `recipe` supplies the backbone, the preprocessing and how to read the source.
    `like` is a run or a cache, whose backbone, preprocessing and blocks are taken.
    `source` is a path, a DataFrame, an indexable dataset of (image, label), or a dict of those by split.
    """
    given = given_values(locals() | settings)
    source = open_images(source, given)
    with_recipe = apply_recipe(given, is_head_or_tuning)
    given = {name: with_recipe[name] for name in ("root", *FIXED_BY_EXTRACT) if name in with_recipe} | given
    template = None
    if like:
        if conflicting := [name for name in BackboneConfig.settings() if name in given]:
            raise MpcacheError(f"--like takes {flag(conflicting[0])} from {like}. Leave one of them out.")
        template = Template.load(Path(like))
        given["blocks"] = [*template.blocks, *ExtractConfig.of(given).cache.blocks]
    path = Path(output or named_after(source.path, ".zarr"))
    with start_extraction(source, ExtractConfig.of(given), path, template) as extraction:
        return extraction.run()
