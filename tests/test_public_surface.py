"""A release's functions, arguments and flags stay. New ones are added to public_surface.json by hand."""

import inspect
import json
from pathlib import Path

import mpcache
from mpcache.cli.main import main
from mpcache.heads import HEADS
from mpcache.recipes import BUILT_IN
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
