import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import tifffile
import tiny

import mpcache
from mpcache import MpcacheError


def test_folders_are_searched_and_probabilities_ranked(model, images, cli):
    predictions = cli("predict", model, images / "test", images / "val/red", "--json")["predictions"]
    assert len(predictions) == 19
    for row in predictions:
        assert row["label"] == row["path"].split("/")[-2] == next(iter(row["probabilities"]))
        assert sum(row["probabilities"].values()) == pytest.approx(1)
    first = predictions[0]
    two = cli("predict", model, first["path"], "--top-k", 2, "--json")["predictions"][0]["probabilities"]
    assert list(two) == list(first["probabilities"])[:2]
    assert cli("predict", model, first["path"]).stdout.startswith(f"{first['path']}  blue ")


def test_an_unreadable_image_is_named_and_shifts_no_prediction(run, flat_images):
    wanted = mpcache.predict(run, flat_images)
    (flat_images / "blue/0003-bad.jpg").write_text("<html>")
    result = mpcache.predict(run, flat_images)
    assert [skip["path"] for skip in result["skipped"]] == [str(flat_images / "blue/0003-bad.jpg")]
    assert [row["path"] for row in result["predictions"]] == [row["path"] for row in wanted["predictions"]]
    np.testing.assert_allclose(tiny.probabilities(result), tiny.probabilities(wanted), atol=1e-5)
    with pytest.raises(MpcacheError, match=r"0003-bad\.jpg"):
        mpcache.predict(run, flat_images, strict=True)


def test_deep_images_that_the_models_rule_does_not_suit(model, tmp_path, caplog):
    tifffile.imwrite("dim.tif", np.array([[7, 4000]], np.uint16))
    tifffile.imwrite("kelvin.tif", np.array([[7, 4000]], np.float32))
    result = mpcache.predict(model, tmp_path)
    assert (len(result["predictions"]), len(result["skipped"])) == (1, 1)
    assert "little of their type's range" in caplog.text
    assert "its float values lie outside 0 to 1" in result["skipped"][0]["reason"]


def test_runs_and_models_score_alike_on_images_and_caches(run, model, images, cache, cli):
    wanted = mpcache.info(run)["metrics"]
    for classifier in (run, model):
        for source in (images, cache):
            assert cli("eval", classifier, source, "--json")["metrics"] == wanted
    assert mpcache.evaluate(model, images / "test")["metrics"] == {"test": wanted["test"]}
    assert mpcache.evaluate(model, images, split="train")["splits"] == {"train": 36}


def test_classes_are_matched_by_name(model, flat_images):
    shutil.rmtree(flat_images / "blue")
    assert mpcache.evaluate(model, flat_images)["metrics"]["test"]["top1"] == 1
    (flat_images / "red").rename(flat_images / "RED")
    with pytest.raises(MpcacheError, match="only in letter case: RED"):
        mpcache.evaluate(model, flat_images)
    assert mpcache.evaluate(model, flat_images, label_case="merge")["metrics"]["test"]["top1"] == 1
    (flat_images / "RED").rename(flat_images / "crimson")
    result = mpcache.evaluate(model, flat_images)
    figures = result["metrics"]["test"]
    assert figures.pop("macro_f1") == 1 / 3  # of green, crimson and red
    assert set(figures.values()) == {0.5}
    assert "count as wrong: crimson" in result["warnings"][0]
    shutil.rmtree(flat_images / "green")
    with pytest.raises(MpcacheError, match="matched by name"):
        mpcache.evaluate(model, flat_images)


def test_a_cache_of_other_features_is_refused(run, images):
    mpcache.extract(images, "c.h5", mean=(0, 0, 0), **tiny.OPTIONS)
    with pytest.raises(MpcacheError, match=r"other features.*mean"):
        mpcache.evaluate(run, "c.h5")


def test_damaged_and_newer_runs_are_refused(run, images, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    data = (copy / "weights.safetensors").read_bytes()
    (copy / "weights.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(MpcacheError, match=r"damaged.*weights\.safetensors"):
        mpcache.predict(copy, images)
    (copy / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(MpcacheError, match="format version 99, from a newer mpcache"):
        mpcache.predict(copy, images)


def test_a_tables_options_are_refused_on_a_cache(run, cache, cli):
    for command in (["eval", run], ["recall"]):
        assert "--label-column was fixed" in cli(*command, cache, "--label-column", "other", status=1).stderr


def test_a_newer_onnx_file_is_refused(model, images):
    proto = onnx.load(model)
    next(entry for entry in proto.metadata_props if entry.key == "format_version").value = "99"
    onnx.save(proto, "newer.onnx")
    with pytest.raises(MpcacheError, match=r"^newer\.onnx has format version 99"):
        mpcache.predict("newer.onnx", images)


def test_a_replaced_run_does_not_come_back_after_a_stop_while_it_was_being_removed(run, cache):
    def stopping(folder, remove=shutil.rmtree):
        if old := list(folder.rglob("weights.safetensors")):
            old[0].unlink()
            raise KeyboardInterrupt
        remove(folder)

    shutil.copytree(run, "run")
    with mock.patch.object(shutil, "rmtree", stopping), pytest.raises(KeyboardInterrupt):
        mpcache.probe(cache, "run", head="knn", force=True)
    shutil.rmtree("run")
    assert mpcache.probe(cache, "run", head="knn")["head"] == "knn"


def test_a_run_comes_back_after_a_kill_while_it_was_being_replaced(run, cache):
    shutil.copytree(run, ".run.replaced")
    with pytest.raises(MpcacheError, match="run exists"):
        mpcache.probe(cache, "run")
    assert tiny.same_weights("run", run)


CLASS_EDITS = [
    ({"classes": ["blue", "green"]}, "lists 2 classes, but the model has 3 outputs"),
    ({"classes": ["a", "b", "c", "d"]}, "lists 4 classes, but the model has 3 outputs"),
    ({"classes": ["a", "a", "c"]}, "a class twice"),
    ({"classes": "abc"}, "not a list of names"),
    ({"task": "regression"}, "regression"),
    ({"task": "detection"}, "detection"),
]


@pytest.mark.parametrize(("edit", "message"), CLASS_EDITS)
def test_edited_metadata_is_checked_against_the_weights_and_the_graph(edit, message, run, model, images):
    record = shutil.copytree(run, Path("run")) / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | edit))
    proto = onnx.load(model)
    for entry in proto.metadata_props:
        entry.value = json.dumps(edit[entry.key]) if entry.key in edit else entry.value
    onnx.save(proto, "m.onnx")
    for path in ("run", "m.onnx"):
        for job in (mpcache.info, lambda path: mpcache.predict(path, images)):
            with pytest.raises(MpcacheError, match=message):
                job(path)


def test_classes_may_be_renamed_in_a_run(run, images):
    record = shutil.copytree(run, Path("run")) / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"classes": ["b", "g", "r"]}))
    assert {row["label"] for row in mpcache.predict("run", images / "val/red")["predictions"]} == {"r"}
