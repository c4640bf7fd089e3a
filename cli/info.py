from collections.abc import Iterator

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import metrics_table, next_step, noun_of, show
from mpcache.errors import some_of
from mpcache.report.cells import model_name
from mpcache.specs import Json

IMAGE_INPUT = "resize {resize} ({resize_mode}, {interpolation}), crop {crop}"
TEXT_INPUT = "text of up to {max_length} tokens"


@click.command("info")
@click.argument("path")
@options.as_json
def command(path: str, as_json: bool) -> None:
    """Describe a cache, a run or an ONNX file.

    \b
    Examples:
      mpcache info photos.zarr
      mpcache info model.onnx --json
    """
    show(mpcache.info(path), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    backbone, rule = result["backbone"], result["backbone"]["preprocessing"]
    facts = {
        result["kind"]: f"{result['path']}, {result['bytes'] / 1e6:,.1f} MB",
        "backbone": f"{backbone['name']} ({backbone['origin']} weights {backbone['weights_hash'][:12]})",
        "input": (TEXT_INPUT if "max_length" in rule else IMAGE_INPUT).format(**rule),
        "task": result["task"],
        "targets" if result["task"] == "regression" else "classes": (
            f"{len(result['classes']):,}: {some_of(result['classes'])}"
        ),
    }
    facts |= _cache_facts(result) if result["kind"] == "cache" else {"head": model_name(result)}
    if window := rule.get("window"):
        facts["window"] = f"{window[0]:g} is black, and {window[1]:g} is white"
    if samples := result.get("samples"):
        facts["samples"] = f"{samples} of your {noun_of(result)}, which an earlier release stored in it"
    if pruning := result.get("pruning"):
        facts["pruned"] = f"{pruning['share']:.1%} of the visual prompts"
    yield from (f"{name:<10}{value}" for name, value in facts.items())
    yield from metrics_table(result.get("metrics", {}))
    yield from (f"Warning: {warning}" for warning in result.get("warnings", []))
    if result["kind"] == "cache" and not result["complete"]:
        yield "It is incomplete. Run the same `mpcache extract` command again to finish it."
    elif result.get("unused_rows"):
        yield next_step("compact", result["path"])


def _cache_facts(result: Json) -> Json:
    shape, splits = result["shape"], ", ".join(f"{n:,} {split}" for split, n in result["splits"].items())
    splits = splits or "without labels"
    tokens = (
        "none"
        if result["summary_only"]
        else f"{shape['tokens']} by {shape['token_width']}, {result['dtype']}"
    )
    return {
        "images": f"{result['images']:,} ({splits}) in {result['root']}; {len(result['skipped']):,} skipped",
        "tokens": f"{tokens}; computed in {result['precision']}",
        **(
            {"blocks": f"{', '.join(map(str, result['blocks']))} of {result['depth']}"}
            if result["blocks"]
            else {}
        ),
        "rows": f"{result['rows']:,}, {result['unused_rows']:,} unused; {result['views']} augmented views",
    }
