import inspect
import json
import os
import re
import shutil
import subprocess
import threading
import zipfile

import pytest
import tiny
import torch

import mpcache
from mpcache.cli.main import main


def modules_after(*commands):
    script = (
        "import json, sys\n"
        "from mpcache.cli.main import main\n"
        "for command in json.loads(sys.argv[1]): main(command, standalone_mode=False)\n"
        "print(); print(*sys.modules)"
    )
    return set(tiny.python("-c", script, json.dumps(commands, default=str)).splitlines()[-1].split())


def test_help_imports_no_torch_and_shows_examples(cli):
    assert not modules_after(["--help"], *([name, "--help"] for name in main.commands)) & {"torch", "numpy"}
    assert all(f"  mpcache {name}" in cli(name, "--help").stdout for name in main.commands)


def test_onnx_files_and_descriptions_need_no_torch(model, run, cache, images):
    commands = [["predict", model, images], ["eval", model, images], ["verify", cache]]
    loaded = modules_after(*commands, *(["info", path] for path in (model, run, cache)))
    assert "onnxruntime" in loaded
    assert not loaded & {"torch", "h5py"}


def test_probing_imports_no_backbone_and_no_compiler(cache):
    loaded = modules_after(["probe", cache, "--epochs", "1"], ["eval", "colours-mp", cache])
    assert "torch" in loaded
    assert not loaded & {"timm", "torchvision", "huggingface_hub", "torch._dynamo", "sklearn"}


def test_every_option_is_an_argument_of_its_job_with_the_same_default():
    for name, command in main.commands.items():
        job = inspect.signature(getattr(mpcache, {"eval": "evaluate"}.get(name, name.replace("-", "_"))))
        parsed = command.make_context(name, ["x"] * sum(p.required for p in command.params)).params
        assert parsed.keys() - {"as_json"} == job.parameters.keys() - {"on_epoch"}
        defaults = {key: p.default for key, p in job.parameters.items() if p.default is not p.empty}
        assert all(parsed.get(key) in (default, None) for key, default in defaults.items())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("extract nowhere", "nowhere does not exist"),
        ("extract .", "no class folders"),
        ("extract {images} -o c.npy", ".zarr, .h5 or .hdf5"),
        ("extract {images} --device gpu", "Unknown device"),
        ("extract {images} --device cuda:99", "cuda:99 was asked for"),
        ("extract {images} --bands 0,1,2", "counted from 1"),
        ("extract {images} --window 5,5", "--window"),
        ("extract {images} --batch-size 0", "--batch-size must be at least 1"),
        ("extract {images} -o junk.h5/c.zarr", "junk.h5"),
        ("probe nowhere.zarr", "nowhere.zarr does not exist"),
        ("probe junk.h5", "junk.h5"),
        ("probe {cache} --head svm", "Choose from: linear, knn, mp"),
        ("probe {cache} --head linear --width 8", "--width"),
        ("probe {cache} --width 30", "multiple of --groups"),
        ("probe {cache} --head gap --mix", "--mix is for mp on a frozen backbone"),
        ("probe {cache} --tune sidetune --side-backbone a/b", "takes a plain timm name"),
        ("probe {cache} --rank 4", "--rank needs a tuning"),
        ("probe {cache} --mixup 0.8", "--mixup is for live training"),
        ("probe {cache} --head mp+ --img-size 32", "--img-size was fixed"),
        ("probe {cache} --head mp+ --tune lora", "mp+ means"),
        ("probe {cache} --head knn --tune lora", "no gradient steps"),
        ("probe {cache} --tune dora", "Choose from: psrp"),
        ("probe {cache} --tune lora --prompts 3", "--prompts"),
        ("probe {cache} --tune lora --prune-tokens 0.5", "needs visual prompts"),
        ("probe {cache} --tune e2vpt --prune-tokens 50", "shares from 0 to below 1"),
        ("compare {images}", "mpcache extract"),
        ("compare {cache} {cache}", "given twice"),
        ("compare {cache} --from-block 1", "needs a tuning"),
        ("compare {cache} --heads mp,svm", "Choose from"),
        ("probe {cache} --epochs 0", "--epochs"),
        ("probe {cache} --lr nan", "--lr"),
        ("probe {cache} --lr 1e39", "--lr takes positive numbers up to"),
        ("probe {cache} --base-lr 1e39", "--base-lr"),
        ("probe {cache} --weight-decay 1e39", "--weight-decay"),
        ("probe {cache} --tune lora --head-lr 1e39", "--head-lr"),
        ("extract {images} --window 0,1e39", "--window"),
        ("extract {images} --decimal-mark ,", "--task regression"),
        ("predict {run} {images} -o p.txt", ".csv or .jsonl"),
        ("probe {cache} --seed -1", "--seed"),
        ("export-onnx {cache}", "not a run"),
        ("export-onnx {run} --opset 11", "--opset"),
        ("predict {run} nowhere.jpg", "nowhere.jpg does not exist"),
        ("predict junk.h5 {images}", "cannot load junk.h5"),
        ("eval {run} {images} --device cuda:99", "cuda:99"),
        ("eval {model} {images} --device cuda:99", "cuda:99"),
        ("info {images}", "not a cache"),
    ],
)
def test_mistakes_get_one_short_message(arguments, message, images, cache, run, model, tmp_path, cli):
    (tmp_path / "junk.h5").write_text("junk")
    result = cli(*arguments.format(images=images, cache=cache, run=run, model=model).split(), status=1)
    assert result.stdout == ""
    assert result.stderr.count("\n") == 1
    assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["junk.h5"]


@pytest.mark.parametrize("arguments", ["extract", "extract x --backbone-args [1]", "probe x --lr fast"])
def test_usage_errors_have_status_2(arguments, cli):
    assert "Usage" in cli(*arguments.split(), status=2).stderr


def test_ctrl_c_that_breaks_a_lock_is_still_an_interruption(monkeypatch, cli):
    def wait(*_, **__):
        with (lock := threading.RLock()):
            lock.release()
            raise KeyboardInterrupt

    monkeypatch.setattr(mpcache, "verify", wait)
    assert "Interrupted" in cli("verify", "c.zarr", status=130).stderr


def test_a_refused_allocation_gets_a_remedy(monkeypatch, cli):
    monkeypatch.setattr(mpcache, "verify", lambda **_: torch.empty(2**60, dtype=torch.uint8))
    assert "Out of memory. Use a smaller --batch-size" in cli("verify", "c.zarr", status=1).stderr


def test_users_text_does_not_act_on_the_terminal(flat_images, cli):
    (flat_images / "red").rename(flat_images / "[bold]\x1b[2Jred")
    (flat_images / "blue/\x1b]0;title\x07.png").touch()
    outputs = [
        cli("extract", flat_images, "-o", "c.h5", *tiny.FLAGS).output,
        cli("probe", "c.h5", "-o", "run", "--head", "linear").output,
        cli("info", "c.h5").output,
        cli("predict", "run", flat_images).output,
    ]
    assert not re.search("[\x1b\x07]", "".join(outputs))
    assert "[bold]\\x1b[2Jred" in outputs[2]


def test_info(cache, run, model, cli):
    assert "63 (36 train, 12 val, 15 test)" in cli("info", cache).stdout
    assert "top-1" in cli("info", run).stdout
    assert "3: blue, green, red" in cli("info", model).stdout
    assert [cli("info", path, "--json")["kind"] for path in (cache, run, model)] == ["cache", "run", "onnx"]


def test_doctor_tells_which_providers_really_start(cli):
    report = cli("doctor", "--json")
    assert report["devices"][0]["device"] == "cpu"
    assert report["onnx_providers"]["CPUExecutionProvider"]
    if not torch.cuda.is_available() and not torch.backends.mps.is_available():
        assert not report["onnx_providers"].get("CUDAExecutionProvider")
        assert "Remedy: If there is one, install its driver" in cli("doctor").stdout


def test_doctor_names_a_tensorrt_that_is_too_new(cli, monkeypatch):
    monkeypatch.setattr("mpcache.export.runtime.has_nvidia_driver", lambda: True)
    monkeypatch.setattr("mpcache.export.runtime.listed_providers", lambda: ["TensorrtExecutionProvider"])
    monkeypatch.setattr("mpcache.export.runtime.provider_works", lambda name: False)
    monkeypatch.setattr("ctypes.util.find_library", lambda name: f"lib{name}.so.11")
    assert "TensorRT 11 is installed" in cli("doctor").stdout


@pytest.mark.pretrained
def test_demo(tmp_path, cli):
    result = cli("demo", "--json")
    assert result["probe"]["metrics"]["test"]["top1"] > 0.9
    assert [path.name for path in tmp_path.iterdir()] == ["mpcache-demo"]
    served = mpcache.evaluate(result["export_onnx"]["model"], f"{result['source']}/test")["metrics"]["test"]
    assert served["top1"] == pytest.approx(result["probe"]["metrics"]["test"]["top1"], abs=0.015)


def test_the_wheel_holds_every_module_and_no_bare_names(tmp_path):
    leave_out = shutil.ignore_patterns(".*", "build", "*.egg-info", "mpcache-demo", "__pycache__")
    project = shutil.copytree(tiny.REPOSITORY, tmp_path / "project", symlinks=True, ignore=leave_out)
    tiny.python("-m", "build", "--no-isolation", "--outdir", "dist", project)  # through the sdist
    names = zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))).namelist()
    wanted = {
        "mpcache/" + str(path.relative_to(project)).removeprefix("mpcache/")
        for top in ("mpcache", "cli", "export")
        for path in (project / top).rglob("*.py")
    }
    assert {name for name in names if name.endswith(".py")} == wanted
    assert {"mpcache/report/frame.html", "mpcache/papers/recipes/vtab.toml"} <= set(names)


def test_on_a_terminal_predictions_are_printed_above_the_bar(model, images):
    script = "import pty, sys; pty.spawn([sys.executable, '-m', 'mpcache', *sys.argv[1:]])"
    terminal = {"env": os.environ | {"TERM": "xterm", "COLUMNS": "60"}, "stdin": subprocess.DEVNULL}
    screen = tiny.python("-c", script, "predict", model, images / "test", **terminal)
    assert "Scoring" in screen
    lines = [line.rpartition("\x1b[2K")[2] for line in screen.splitlines()]  # that code erases a line
    printed = [line.split()[0] for line in lines if line.endswith("%")]
    assert printed == sorted(map(str, (images / "test").glob("*/*")))
