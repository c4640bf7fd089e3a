import json
import re
from pathlib import Path

from click.testing import CliRunner

from benchmarks import gpu
from benchmarks.__main__ import main

HIDDEN = ("zarr", "imagecodecs")


def test_every_benchmark_runs_at_a_toy_size():
    result = CliRunner().invoke(main, ["--quick", "--rows", "rows.json"], catch_exceptions=False)
    rows = json.loads(Path("rows.json").read_text())
    assert len(rows) == len(re.findall(r"^\| .*\d.* \|$", result.stdout, re.MULTILINE)) > 25
    assert sum(row["baseline"] is not None for row in rows) == 27


def test_the_gpu_check_goes_on_past_a_failure_and_names_what_it_skips(tmp_path, monkeypatch):
    """The whole rehearsal, `python -m benchmarks.gpu --device cpu`, takes too long to run here."""
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu, "find_spec", lambda name: name not in HIDDEN or None)
    check = gpu.Check("cpu", "quick", tmp_path, Path("report.json"), seconds=600)
    check.benchmark("batches")
    assert not json.loads(Path("report.json").read_text())["ok"]  # nothing has failed, but some is skipped
    assert not check.has_failed
    check._command("info", "nowhere")
    check.seconds = 0
    check.tests()
    report = json.loads(Path("report.json").read_text())
    assert [step["status"] for step in report["steps"]] == ["passed", "failed", "skipped"]
    assert check.has_failed
    assert [row["what"] for row in report["steps"][0]["rows"]] == ["Shuffled batches from a warm HDF5 cache"]
    assert all(f"{name} is not installed" in " ".join(report["skipped"]) for name in HIDDEN)
