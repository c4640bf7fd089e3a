"""The commands that look into data, files and the machine."""

from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import aligned, metrics_table, next_step, sample_noun, show
from mpcache.config.inputs import SourceConfig
from mpcache.errors import shortlist
from mpcache.report.cells import model_name, recall_cells
from mpcache.runtime.display import label_text
from mpcache.specs import Json

SHOWN = 5
IMAGE_INPUT = "resize {resize} ({resize_mode}, {interpolation}), crop {crop}"
TEXT_INPUT = "text of up to {max_length} tokens"


@click.command("audit")
@click.argument("cache")
@options.output("The folder for the page and the table.  [default: CACHE's name, -audit]")
@click.option("--root", metavar="FOLDER", help="Where the cache's images are now, for the page's thumbnails.")
@options.device()
@options.force
@options.as_json
def audit(as_json: bool, **arguments: Any) -> None:
    """Find likely wrong labels, and near-duplicates.

    This writes a page of thumbnails, and a table of all labels with the suspects first. Correct the table
    and give it to `mpcache extract`, which then computes nothing.

    \b
    Examples:
      mpcache audit photos.zarr -o audit
      mpcache extract audit/labels.csv -o photos.zarr
    """
    show(mpcache.audit(**arguments), as_json, describe_audit)


def describe_audit(result: Json) -> Iterator[str]:
    suspects = result["suspects"]
    pairs = result["duplicates"]
    if rows := [
        [one["path"], label_text(one["label"]), label_text(one["suggested"])] for one in suspects[:SHOWN]
    ]:
        yield from map(str.rstrip, aligned([["most suspect", "label", "suggested"], *rows], names=3))
    yield (
        f"Suspect labels: {len(suspects):,} of {result['images']:,}. Pairs of near-duplicates: "
        f"{len(pairs):,}, of which {sum(pair['across_splits'] for pair in pairs):,} lie across splits."
    )
    if any(one["split"] != "train" for one in suspects):
        yield "Correcting only the suspects of the test or validation split makes its figure optimistic."
    if result["command"]:
        yield f"Look at {result['report']}, and correct {result['table']}."
        yield next_step(*result["command"])
    else:
        yield f"Look at {result['report']}, and correct the labels in your dataset."


@click.command("recall")
@click.argument("source", metavar="CACHE|SOURCE")
@options.output("The report to write.  [default: the input's name, -recall.html]")
@click.option("--run", metavar="RUN", help="Embed the images with this run's backbone, tuned or not.")
@click.option(
    "--split", type=click.Choice(["val", "test"]), help="The split to search within.  [default: test]"
)
@click.option(
    "--seed", type=int, default=0, show_default=True, help="The seed of the map into the Poincaré ball."
)
@options.from_config(SourceConfig, options.TABLE_SETTINGS)
@options.device()
@options.strict
@options.force
@options.as_json
def recall(as_json: bool, **arguments: Any) -> None:
    """Measure how well embeddings find their own class.

    Gives Recall@K by cosine distance, and in a Poincaré ball whose map is trained on the training split.

    \b
    Examples:
      mpcache recall photos.zarr
      mpcache recall photos.zarr --run photos-mp+
    """
    show(mpcache.recall(**arguments), as_json, describe_recall)


def describe_recall(result: Json) -> Iterator[str]:
    yield from aligned(recall_cells(result))
    yield f"Wrote {result['report']}, for {result['images']:,} {result['split']} images."


@click.command("info")
@click.argument("path")
@options.as_json
def info(path: str, as_json: bool) -> None:
    """Describe a cache, a run or an ONNX file.

    \b
    Examples:
      mpcache info photos.zarr
      mpcache info model.onnx --json
    """
    show(mpcache.info(path), as_json, describe_info)


def describe_info(result: Json) -> Iterator[str]:
    backbone = result["backbone"]
    rule = result["backbone"]["preprocessing"]
    facts = {
        result["kind"]: f"{result['path']}, {result['bytes'] / 1e6:,.1f} MB",
        "backbone": f"{backbone['name']} ({backbone['origin']} weights {backbone['weights_hash'][:12]})",
        "input": (TEXT_INPUT if "max_length" in rule else IMAGE_INPUT).format(**rule),
        "task": result["task"],
        "targets" if result["task"] == "regression" else "classes": (
            f"{len(result['classes']):,}: {shortlist(result['classes'])}"
        ),
    }
    facts |= _cache_facts(result) if result["kind"] == "cache" else {"head": model_name(result)}
    if window := rule.get("window"):
        facts["window"] = f"{window[0]:g} is black, and {window[1]:g} is white"
    if samples := result.get("samples"):
        facts["samples"] = f"{samples} of your {sample_noun(result)}, which an earlier release stored in it"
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
    shape = result["shape"]
    splits = ", ".join(f"{n:,} {split}" for split, n in result["splits"].items())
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


@click.command("doctor")
@options.as_json
def doctor(as_json: bool) -> None:
    """Try this machine's devices and ONNX providers.

    \b
    Examples:
      mpcache doctor
    """
    show(mpcache.doctor(), as_json, describe_doctor)


def describe_doctor(result: Json) -> Iterator[str]:
    yield ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    yield "Devices:"
    for device in result["devices"]:
        yield f"  {device['device']} ({device['name']}): --precision auto is {device['precision']}"
    yield "ONNX providers:"
    for provider, starts in result["onnx_providers"].items():
        yield f"  {provider} {'starts' if starts else 'does not start'}"
    for entry in result["problems"]:
        yield f"Problem: {entry['problem']}"
        yield f"  Remedy: {entry['remedy']}"
    yield next_step("demo")
