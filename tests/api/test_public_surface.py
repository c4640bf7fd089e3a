"""A release's functions, arguments and flags stay. New ones are added to public_surface.json by hand."""

import inspect
import json
import re
from pathlib import Path

import pytest
import tiny

import mpcache
from mpcache.cli.main import main
from mpcache.config.recipes import BUILT_IN
from mpcache.heads import HEADS
from mpcache.tuning import TUNINGS


def surface():
    functions = {name: job for name in mpcache.__all__ if inspect.isfunction(job := getattr(mpcache, name))}
    return {
        "names": " ".join(mpcache.__all__),
        "recipes": " ".join(sorted(BUILT_IN)),
        "heads": " ".join(HEADS),
        "tunings": " ".join(TUNINGS),
        "functions": {name: arguments_of(job) for name, job in functions.items()},
        "commands": {
            name: " ".join(sorted(map(spelled, command.params))) for name, command in main.commands.items()
        },
    }


def spelled(option):
    choices = getattr(option.type, "choices", ())
    return "/".join(option.opts + option.secondary_opts) + f"={'|'.join(choices)}" * bool(choices)


def arguments_of(job):
    signature = inspect.signature(job)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(bare))


def test_the_public_surface_is_the_recorded_one():
    assert surface() == json.loads(Path(__file__).with_name("public_surface.json").read_text())


@pytest.mark.parametrize("job", ["extract", "fit", "probe", "compare", "evaluate", "recall"])
def test_an_unknown_keyword_is_a_type_error(job):
    with pytest.raises(TypeError, match=f"{job}.. got an unexpected keyword argument 'epoch'"):
        getattr(mpcache, job)("a", "b", epoch=3)


def test_results_have_the_documented_keys(images, cache, run, shortcuts, no_export):
    mpcache.extract(images / "val", "pool.h5", unlabelled=True, **tiny.OPTIONS)
    results = {
        "suggest": mpcache.suggest("pool.h5"),
        "fit": mpcache.fit(cache),
        "extract": mpcache.extract(images, "c.h5", **tiny.OPTIONS),
        "probe": mpcache.probe(cache, "run", head="knn"),
        "series": mpcache.probe(cache, "series", head="knn", seeds=2),
        "compare": mpcache.compare(cache, heads="knn"),
        "export_onnx": mpcache.export_onnx("run", head_only=True, device="cpu"),
        "predict": mpcache.predict(run, images / "val"),
        "evaluate": mpcache.evaluate(run, cache),
        "audit": mpcache.audit(cache),
        "recall": mpcache.recall(cache),
        "verify": mpcache.verify(cache),
        "compact": mpcache.compact("c.h5"),
        "info": mpcache.info(run),
        "doctor": mpcache.doctor(),
    }
    manual = (tiny.REPOSITORY / "docs/python.md").read_text().partition("## What the keys hold")[0]
    rows = re.findall(r"^\| `(\w+)(\(|`, for \[a series).*? \| (.*) \|$", manual, re.MULTILINE)
    documented = {
        name if call == "(" else "series": re.sub(r"\(.*?\)", "", keys) for name, call, keys in rows
    }
    assert documented.keys() == {*results, "demo", "load"}
    for name, result in results.items():
        keys = set(re.findall(r"`(\w+)`", documented[name]))
        assert keys <= result.keys() if name == "info" else keys == result.keys(), name
