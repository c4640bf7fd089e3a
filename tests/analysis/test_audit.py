"""`audit`, and the way from its table back into the cache."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import mpcache
from mpcache import MpcacheError
from mpcache.metrics import linalg


def rows_of(table):
    with open(table, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write(table, rows, **options):
    with open(table, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)


def test_wrong_labels_of_every_split_come_first_and_can_be_mended(images, cli):
    root = shutil.copytree(images, Path("photos"))
    for split in ("train", "val", "test"):
        min((root / split / "red").iterdir()).rename(root / split / "blue" / "wrong.png")
    mpcache.extract(root, "c.zarr", **tiny.OPTIONS)
    suspects = cli("audit", "c.zarr", "-o", "audit", "--json")["suspects"]
    assert sorted((one["path"], one["label"], one["suggested"]) for one in suspects) == [
        (f"{split}/blue/wrong.png", "blue", "red") for split in ("test", "train", "val")
    ]
    page = Path("audit/report.html").read_text()
    assert "makes the figure optimistic" in page
    assert page.count("data:image/jpeg") >= 3

    rows = rows_of("audit/labels.csv")
    assert [row["path"] for row in rows[:3]] == [one["path"] for one in suspects]
    write(
        "audit/labels.csv", [row | {"label": row["suggested"] or row["label"]} for row in rows], delimiter=";"
    )
    result = mpcache.extract("audit/labels.csv", "c.zarr")
    assert (result["extracted"], result["splits"]) == (0, {"train": 36, "val": 12, "test": 15})
    assert "holds changes to" in cli("audit", "c.zarr", "-o", "audit", "--force", status=1).stderr
    assert mpcache.audit("c.zarr", "again")["suspects"] == []
    assert "Suspect labels: 0 of 63" in cli("audit", "c.zarr", "-o", "again", "--force").stdout


def test_a_copy_is_found_across_splits(digits):
    root = shutil.copytree(digits.with_suffix(""), Path("digits"))
    original = min((root / "train/3").iterdir())
    Image.open(original).convert("RGB").point(lambda value: min(255, value + 2)).save(
        root / "test/3/copy.png"
    )
    mpcache.extract(root, shutil.copytree(digits, "c.zarr"))
    first = mpcache.audit("c.zarr")["duplicates"][0]
    assert [one["path"] for one in first["images"]] == [f"train/3/{original.name}", "test/3/copy.png"]
    assert first["across_splits"]


@pytest.mark.parametrize(
    ("options", "labels", "wrong", "suggested"),
    [
        ({}, {"red": "=cmd()", "green": "<b>é", "blue": "-5"}, "-5", "=cmd()"),
        (
            {"task": "multilabel"},
            {"red": "a, b|warm", "green": "cold", "blue": "cold|sea"},
            "cold",
            ["a, b", "warm"],
        ),
        (
            {"task": "regression", "decimal_mark": "comma"},
            {"red": "1,125", "green": "-2,5", "blue": "7"},
            "-20",
            {"grade": pytest.approx(1.125, abs=2.5)},
        ),
    ],
)
def test_the_table_gives_back_the_same_dataset(flat_images, options, labels, wrong, suggested):
    paths = sorted(flat_images.rglob("*.png"))
    rows = [
        {"file": p.relative_to(flat_images), "grade": labels[p.parent.name], "patient": f"+p{n // 2}"}
        for n, p in enumerate(paths)
    ]
    rows[-1]["grade"] = wrong
    write(flat_images / "t.csv", rows)
    separator = {"label_separator": "|"} if isinstance(suggested, list) else {}
    mpcache.extract(
        flat_images / "t.csv", "c.h5", label_column="grade", **options, **separator, **tiny.OPTIONS
    )
    before = [tiny.column(Path("c.h5"), name) for name in ("label", "split", "group")]
    first = mpcache.audit("c.h5", "audit")["suspects"][0]
    assert first["path"] == "red/0031.png"
    assert first["suggested"] == suggested
    assert "<b>é" not in Path("audit/report.html").read_text()
    assert not any(
        cell.startswith(("=", "+")) for row in rows_of("audit/labels.csv") for cell in row.values()
    )
    assert mpcache.extract("audit/labels.csv", "c.h5")["extracted"] == 0
    assert [tiny.column(Path("c.h5"), name) for name in ("label", "split", "group")] == before


@pytest.mark.parametrize(("groups", "batch"), [(range(20), 7), ([0, 1, 2, 0, 3, 3, 0, 4, 5, 0] * 2, 20)])
def test_the_closed_form_equals_fitting_without_the_group(groups, batch, monkeypatch):
    monkeypatch.setattr(linalg, "PENALTIES", (0.3,))
    monkeypatch.setattr(linalg, "MOST_ROWS", batch)
    groups = np.array(groups)
    summaries, targets = torch.randn(20, 30, generator=torch.Generator().manual_seed(0)).split([28, 2], dim=1)
    points = torch.nn.functional.normalize(summaries - summaries.mean(0))
    kernel, mean = (linalg.SHARPNESS * (points @ points.T - 1)).exp(), targets.mean(0)
    batches = list(linalg.LeaveOneOut(summaries, targets.__getitem__, groups).batches())
    rows, found = map(torch.cat, zip(*batches, strict=True))
    assert sorted(rows.tolist()) == list(range(20))
    for row, values in zip(rows, found, strict=True):
        rest = torch.from_numpy(groups != groups[row])
        weights = torch.linalg.solve(
            kernel[rest][:, rest] + 0.3 * torch.eye(rest.sum()), targets[rest] - mean
        )
        np.testing.assert_allclose(values, kernel[row, rest] @ weights + mean, atol=1e-4)


def test_the_search_in_blocks_equals_the_whole_one(monkeypatch):
    monkeypatch.setattr(linalg, "BLOCK", 4)
    points = torch.randn(23, 5, generator=torch.Generator().manual_seed(0))
    queries, rows = torch.nn.functional.normalize(points).split([10, 13])
    assert torch.equal(linalg.most_similar(queries, rows, 6)[1], (queries @ rows.T).topk(6).indices)


def test_only_a_cache_with_labels_is_audited(flat_images):
    with pytest.raises(MpcacheError, match="is not a cache"):
        mpcache.audit(flat_images)
    mpcache.extract(flat_images, "c.h5", unlabelled=True, **tiny.OPTIONS)
    with pytest.raises(MpcacheError, match="has no labels"):
        mpcache.audit("c.h5")


def test_the_printed_command_works_for_moved_images_and_unusual_columns(flat_images, cli):
    outside = tiny.save(tiny.picture(77), Path("outside.png").resolve())
    rows = [(path.relative_to(flat_images), path.parent.name) for path in flat_images.rglob("*.png")]
    write(
        flat_images / "t.csv", [{"photo": path, "species": name} for path, name in [(outside, "red"), *rows]]
    )
    mpcache.extract(
        flat_images / "t.csv", "c.h5", path_column="photo", label_column="species", **tiny.OPTIONS
    )
    assert cli(*mpcache.audit("c.h5", "first")["command"], "--json")["reused"] == 31
    assert (
        cli(*mpcache.audit("c.h5", "second", root=flat_images.rename("moved"))["command"], "--json")["reused"]
        == 31
    )


def test_edited_splits_count_although_the_first_tables_were_ignored(flat_images):
    paths = sorted(flat_images.rglob("*.png"))
    write(
        flat_images / "t.csv",
        [
            {"path": path.relative_to(flat_images), "label": path.parent.name, "split": "test"}
            for path in paths
        ],
    )
    mpcache.extract(flat_images / "t.csv", "c.h5", split_column="none", **tiny.OPTIONS)
    mpcache.audit("c.h5", "audit")
    rows = rows_of("audit/labels.csv")
    rows[0]["split"] = "test"
    write(Path("audit/labels.csv"), rows)
    mpcache.extract("audit/labels.csv", "c.h5")
    assert tiny.column(Path("c.h5"), "split") == {row["path"]: row["split"] for row in rows}
