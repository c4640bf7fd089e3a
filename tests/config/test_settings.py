"""A setting is one field, and everything else follows from it."""

import inspect
from dataclasses import dataclass, make_dataclass, replace
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import mpcache
from mpcache import MpcacheError
from mpcache.cache.reader import Cache
from mpcache.cli.options import from_config
from mpcache.config.jobs import ExtractConfig, ProbeConfig
from mpcache.config.setting import setting
from mpcache.config.training import OptimisationConfig, TrainConfig
from mpcache.heads import HEADS
from mpcache.specs import BackboneSpec, differences
from mpcache.training.schedule import Schedule
from mpcache.tuning import TUNINGS


@pytest.mark.parametrize(
    ("job", "config", "lacking"), [("probe", ProbeConfig, set()), ("extract", ExtractConfig, {"max_memory"})]
)
def test_a_public_functions_keywords_are_its_configs_settings(job, config, lacking):
    keywords = inspect.signature(getattr(mpcache, job)).parameters
    others = {"source", "output", "recipe", "like", "on_epoch"}
    assert keywords.keys() - others == config.settings().keys() - lacking
    for name, one in config.settings().items():
        assert name in lacking or keywords[name].default in (None, one.default)


def test_a_new_field_gets_a_flag_a_check_and_an_entry_in_the_run():
    @dataclass(frozen=True, kw_only=True)
    class WithClip(OptimisationConfig):
        clip: float | None = setting(None, "Clip the gradient's length to this value.", at_least=0)

    @click.command()
    @from_config(WithClip)
    def command(**values):
        click.echo(Schedule.of(WithClip.build(values), 100, 16).as_settings()["clip"])

    assert CliRunner().invoke(command, ["--clip", "0.5"]).stdout == "0.5\n"
    assert "Clip the gradient's length" in CliRunner().invoke(command, ["--help"]).stdout
    with pytest.raises(MpcacheError, match="--clip must be at least 0"):
        WithClip(clip=-1)


def test_a_new_field_of_the_backbones_spec_enters_the_fingerprint(cache):
    extended = make_dataclass(
        "Extended", [("blocks", int, 0)], bases=(BackboneSpec,), frozen=True, kw_only=True
    )
    spec = extended(**vars(Cache(Path(cache)).layout.backbone))
    assert differences(spec.fingerprint(), replace(spec, blocks=8).fingerprint()) == ["blocks is 0, not 8"]
    assert spec.fingerprint() == replace(spec, name="elsewhere").fingerprint()


@pytest.mark.parametrize(("name", "registry"), [("head", HEADS), ("tune", TUNINGS)])
def test_the_help_names_every_head_and_tuning(name, registry):
    assert set(registry) <= {word.strip(".,") for word in TrainConfig.settings()[name].help.split()}


def test_the_short_help_of_probe_is_short_and_the_long_one_whole(cli):
    short, long = (cli("probe", flag).stdout for flag in ("--help", "--help-all"))
    assert len(short.splitlines()) <= 60
    assert "--help-all" in short
    assert all(f"--{name.replace('_', '-')}" in long for name in ProbeConfig.settings())
