"""Every head, tuning and task gives the results that are recorded; see golden.py."""

import json

import golden
import pytest
import torch

pytestmark = pytest.mark.usefixtures("shortcuts")
TRUNCATED_NORMAL = ("tuned-psrp", "tuned-regression", "lars")
RECORDED = json.loads(golden.RECORD.read_text())


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("golden")


def flat(value, place=""):
    if not isinstance(value, dict | list):
        return {place: value}
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return {inner: leaf for key, one in entries for inner, leaf in flat(one, f"{place}/{key}").items()}


@pytest.mark.parametrize("name", golden.CASES)
def test_a_training_gives_its_recorded_result(name, folder):
    if name in TRUNCATED_NORMAL and torch.__version__ < "2.14":
        pytest.skip("PyTorch 2.11 draws other numbers from a truncated normal distribution")
    found, wanted = golden.outcome(name, folder), RECORDED[name]
    assert found["exact"] == wanted["exact"]
    assert flat(found["close"]) == pytest.approx(flat(wanted["close"]), rel=1e-2, abs=2e-3)
