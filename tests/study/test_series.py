import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
import tiny

import mpcache
from mpcache import MpcacheError
from mpcache.runs.run import Run


def task(root, wrong):
    """Of its six test images, `wrong` have another colour's label."""
    colours, seeds = list(tiny.COLOURS), iter(range(100))
    for name, count in {"train800": 12, "val200": 6, "test": 6}.items():
        lines = []
        for n in range(count):
            tiny.save(tiny.picture(next(seeds), colours[n % 3]), root / "images" / f"{name}{n}.png")
            lines.append(f"images/{name}{n}.png {(n + (name == 'test' and n < wrong)) % 3}\n")
        (root / f"{name}.txt").write_text("".join(lines))


def test_a_folder_of_tasks_gives_group_means_and_resumes(cli):
    for name, wrong in {"dtd": 0, "svhn": 3, "eurosat": 2, "mine": 6}.items():
        task(Path("tasks", name), wrong)
    command = ["probe", "tasks", "-o", "out", "--recipe", "vtab", "--head", "knn", "--seed", 0, *tiny.FLAGS]
    result = cli(*command, "--json")
    means = {name: (one["metrics"]["test"]["top1"], one["tasks"]) for name, one in result["groups"].items()}
    assert means == {"natural": (0.75, 2), "specialized": (pytest.approx(4 / 6), 1)}
    assert (result["mode"], len(Run.load(Path("out/dtd-seed0")).trained_on)) == ("cached", 18)

    kept = tiny.contents(Path("out/dtd-seed0"))
    task(Path("tasks/svhn"), 0)
    assert "svhn-seed0 was made with other settings or files" in cli(*command, status=1).stderr
    shutil.rmtree("out/svhn-seed0")
    assert "Mean of 2 of the 7 natural tasks" in cli(*command).stdout
    assert (
        json.loads(Path("out/series.json").read_text())["groups"]["natural"]["metrics"]["test"]["top1"] == 1
    )
    assert tiny.contents(Path("out/dtd-seed0")) == kept
    assert "Give one of its runs: out/dtd-seed0" in cli("export-onnx", "out", status=1).stderr


def test_shots_are_nested_draws_with_a_mean_and_a_spread(digits):
    result = mpcache.probe(digits, "out", head="knn", shots=[4, 1])
    images = {(k, s): Run.load(Path(f"out/{k}shot-seed{s}")).trained_on for k in (1, 4) for s in range(3)}
    assert all(len(drawn) == 10 * k for (k, _), drawn in images.items())
    assert np.isin(images[1, 0], images[4, 0]).all()
    assert not np.isin(images[1, 1], images[4, 0]).all()
    assert np.bincount(tiny.weights("out/4shot-seed0")["labels"]).tolist() == [4] * 10
    for row in result["results"]:
        figures = [mpcache.evaluate(one["run"], digits)["metrics"]["test"]["top1"] for one in row["seeds"]]
        assert row["metrics"]["test"]["top1"] == pytest.approx(statistics.mean(figures))
        assert row["spread"]["test"]["top1"] == pytest.approx(statistics.stdev(figures))
    assert result["metrics"] == result["results"][1]["metrics"]


def test_too_few_images_for_the_shots_are_named(cache):
    [warning] = mpcache.probe(cache, "run", head="knn", shots=13)["warnings"]
    assert "fewer than 13 training images: blue, green, red" in warning


def test_a_series_does_not_move_into_another_folder(cache, flat_images):
    with pytest.raises(MpcacheError, match="is not a series"):
        mpcache.probe(cache, flat_images, seeds=2, force=True)


def test_a_series_is_replaced_only_with_force_and_a_refused_one_leaves_nothing(cache):
    with pytest.raises(MpcacheError, match="multiple of --groups"):
        mpcache.probe(cache, "out", seeds=2, width=30)
    assert not Path("out").exists()
    first = mpcache.probe(cache, "out", head="knn", seeds=2)
    with pytest.raises(MpcacheError, match="other runs: seed0, seed1"):
        mpcache.probe(cache, "out", head="knn", shots=[1, 2])
    assert mpcache.probe(cache, "out", head="knn", seeds=2, force=True)["results"] != first["results"]


def test_without_a_test_split_every_draw_is_scored_on_the_whole_validation_split(flat_images):
    mpcache.extract(flat_images, "c.h5", val_fraction=0.5, **tiny.OPTIONS)
    mpcache.probe("c.h5", "run", head="knn", shots=1)
    assert "3 train, 3 val, 15 test images" in Path("run/report.html").read_text()
    assert mpcache.evaluate("run", "c.h5")["splits"] == {"val": 15}


def test_shots_and_their_validation_share_no_group(flat_images):
    rows = [
        f"{p},{p.parent.name},{p.parent.name}{n % 2}" for n, p in enumerate(sorted(flat_images.glob("*/*")))
    ]
    Path("t.csv").write_text("\n".join(["path,label,patient", *rows]))
    result = mpcache.probe("t.csv", "out", head="knn", shots=1, seeds=3, val_fraction=0, **tiny.OPTIONS)
    assert result["metrics"].keys() == {"val"}
    assert result["warnings"] == []


def test_a_class_whose_shots_take_its_only_group_is_named(flat_images, cli):
    rows = [
        f"{p},{p.parent.name},{p.stem if p.parent.name != 'red' else 'x'}" for p in flat_images.glob("*/*")
    ]
    Path("t.csv").write_text("\n".join(["path,label,patient", *rows]))
    result = cli("probe", "t.csv", "--head", "knn", "--shots", 1, "--val-fraction", 0, *tiny.FLAGS)
    assert "leave none for validation: red." in result.stderr


def test_the_vtab_recipe_searches_once(digits):
    [row] = mpcache.probe(digits, "out", recipe="vtab", head="gap", epochs=2)["results"]
    chosen = row["seeds"][0]["choices"]["lr"]
    tried = [mpcache.info(one["run"])["settings"]["lr"] for one in row["seeds"]]
    assert tried == [[1e-3, 3e-3, 1e-2], [chosen], [chosen]]
    assert not tiny.same_weights("out/seed1", "out/seed2")


def test_later_seeds_of_a_refit_keep_the_first_seeds_pruning(images, shortcuts):
    options = tiny.tunable("vit") | {"head": "linear", "tune": "vpt-deep", "epochs": 1, "refit": True}
    mpcache.probe(images, "out", seeds=2, prune_tokens=[0.3, 0.7], **options)
    first, second = (mpcache.info(f"out/seed{seed}")["pruning"] for seed in range(2))
    assert (len(first["tried"]), len(second["tried"]), second["tokens"]) == (2, 1, first["tokens"])


def test_a_refused_replacement_leaves_the_finished_series(cache):
    mpcache.probe(cache, "series", seeds=2, epochs=1)
    record = Path("series/series.json").read_bytes()
    with pytest.raises(MpcacheError, match="width"):
        mpcache.probe(cache, "series", seeds=2, epochs=1, width=7, force=True)
    assert Path("series/series.json").read_bytes() == record
