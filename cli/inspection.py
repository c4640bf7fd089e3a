"""The commands that look into data, files and the machine."""

from collections.abc import Iterator

import click

from mpcache.cli import options
from mpcache.cli.options import Job
from mpcache.cli.output import aligned, metrics_table, next_step, sample_noun
from mpcache.config.inputs import SourceConfig
from mpcache.errors import shortlist
from mpcache.report.cells import growth_cells, model_name, recall_cells
from mpcache.runtime.display import label_text
from mpcache.specs import Json

SHOWN = 5  # of an audit's suspects
IMAGE_INPUT = "resize {resize} ({resize_mode}, {interpolation}), crop {crop}"
TEXT_INPUT = "text of up to {max_length} tokens"


@click.command("audit", cls=Job)
@click.argument("cache")
@options.output(help="The folder for the page and the table.  [default: CACHE's name, -audit]")
@click.option("--root", metavar="FOLDER", help="Where the cache's images are now, for the page's thumbnails.")
@options.device()
@options.force
def audit(result: Json) -> Iterator[str]:
    """Find likely wrong labels, and near-duplicates.

    This writes a page of thumbnails, and a table of all labels with the suspects first. Correct the table
    and give it to `mpcache extract`, which then computes nothing.

    \b
    Examples:
      mpcache audit photos.zarr -o audit
      mpcache extract audit/labels.csv -o photos.zarr
    """
    suspects = result["suspects"]
    pairs = result["duplicates"]
    rows = [[row["path"], label_text(row["label"]), label_text(row["suggested"])] for row in suspects[:SHOWN]]
    if rows:
        yield from map(str.rstrip, aligned([["most suspect", "label", "suggested"], *rows], names=3))
    yield (
        f"Suspect labels: {len(suspects):,} of {result['images']:,}. Pairs of near-duplicates: "
        f"{len(pairs):,}, of which {sum(pair['across_splits'] for pair in pairs):,} lie across splits."
    )
    if any(suspect["split"] != "train" for suspect in suspects):
        yield "Correcting only the suspects of the test or validation split makes its figure optimistic."
    if not (suspects or pairs):
        yield f"Wrote {result['report']} and {result['table']}. There is nothing to correct."
    elif result["command"]:
        yield f"Look at {result['report']}, and correct {result['table']}."
        yield next_step(*result["command"])
    else:
        yield f"Look at {result['report']}, and correct the labels in your dataset."


@click.command("suggest", cls=Job)
@click.argument("cache")
@click.option("-n", "n", type=int, default=100, show_default=True, help="How many images to pick.")
@options.output(help="The folder for the page and the table.  [default: CACHE's name, -suggest-LABELS]")
@click.option("--root", metavar="FOLDER", help="Where the cache's images are now, for the page's pictures.")
@click.option("--seed", type=int, default=0, show_default=True, help="The seed of the random picks.")
@options.force
def suggest(result: Json) -> Iterator[str]:
    """Pick the images that are worth labelling next.

    This writes a page on which to label them, and a table that you can fill in instead. Give the table to
    `mpcache extract`, which adds its labels to the cache. Then ask again, or train.

    \b
    Examples:
      mpcache extract inbox/ --unlabelled
      mpcache suggest inbox.zarr -o round1
      mpcache extract round1/labels.csv -o inbox.zarr
    """
    if result["growth"]:
        yield from aligned(growth_cells(result["growth"]), names=0)
        yield "These are a quick head's figures. Once they stop rising, more labels will add little."
    elif result["labelled"]:
        yield "There are still too few labels from random picks to estimate the accuracy."
    yield f"Picked {len(result['images']):,} of {result['unlabelled']:,} images without a label."
    if result["command"]:
        yield f"Label them on {result['report']}, or fill in {result['table']}."
        yield next_step(*result["command"])
    else:
        yield f"{result['table']} lists them. Label them in your dataset, and extract that again."


@click.command("recall", cls=Job)
@click.argument("source", metavar="CACHE|SOURCE")
@options.output(help="The report to write.  [default: the input's name, -recall.html]")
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
def recall(result: Json) -> Iterator[str]:
    """Measure how well embeddings find their own class.

    Gives Recall@K by cosine distance, and in a Poincaré ball whose map is trained on the training split.

    \b
    Examples:
      mpcache recall photos.zarr
      mpcache recall photos.zarr --run photos-mp+
    """
    yield from aligned(recall_cells(result))
    yield f"Wrote {result['report']}, for {result['images']:,} {result['split']} images."


@click.command("info", cls=Job)
@click.argument("path")
def info(result: Json) -> Iterator[str]:
    """Describe a cache, a run or an ONNX file.

    \b
    Examples:
      mpcache info photos.zarr
      mpcache info model.onnx --json
    """
    backbone = result["backbone"]
    preprocessing = backbone["preprocessing"]
    noun = "targets" if result["task"] == "regression" else "classes"
    facts = {
        result["kind"]: f"{result['path']}, {result['bytes'] / 1e6:,.1f} MB",
        "backbone": f"{backbone['name']} ({backbone['origin']} weights {backbone['weights_hash'][:12]})",
        "input": (TEXT_INPUT if "max_length" in preprocessing else IMAGE_INPUT).format(**preprocessing),
        "task": result["task"],
        noun: f"{len(result['classes']):,}: {shortlist(result['classes'])}",
    }
    facts |= _cache_facts(result) if result["kind"] == "cache" else {"head": model_name(result)}
    if window := preprocessing.get("window"):
        facts["window"] = f"{window[0]:g} is black, and {window[1]:g} is white"
    if samples := result.get("samples"):
        facts["samples"] = f"{samples} of your {sample_noun(result)}, which an earlier release stored in it"
    if pruning := result.get("pruning"):
        facts["pruned"] = f"{pruning['share']:.1%} of the visual prompts"
    yield from (f"{name:<10}{value}" for name, value in facts.items())
    yield from metrics_table(result)
    yield from (f"Warning: {warning}" for warning in result.get("warnings", []))
    if result["kind"] == "cache" and not result["complete"]:
        yield "It is incomplete. Run the same `mpcache extract` command again to finish it."
    elif result.get("unused_rows"):
        yield next_step("compact", result["path"])


def _cache_facts(result: Json) -> Json:
    shape = result["shape"]
    counts = result["splits"] | {"without labels": result["unlabelled"]}
    splits = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    tokens = f"{shape['tokens']} by {shape['token_width']}, {result['dtype']}"
    facts = {
        "images": f"{result['images']:,} ({splits}) in {result['root']}; {len(result['skipped']):,} skipped",
        "tokens": f"{'none' if result['summary_only'] else tokens}; computed in {result['precision']}",
    }
    if result["blocks"]:
        facts["blocks"] = f"{', '.join(map(str, result['blocks']))} of {result['depth']}"
    facts["rows"] = f"{result['rows']:,}, {result['unused_rows']:,} unused; {result['views']} augmented views"
    return facts


@click.command("doctor", cls=Job)
def doctor(result: Json) -> Iterator[str]:
    """Try this machine's devices and ONNX providers.

    \b
    Examples:
      mpcache doctor
    """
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
