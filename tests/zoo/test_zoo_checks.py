"""The zoo against its baseline, so that a cell which stops passing turns the tests red."""

import dataclasses
from pathlib import Path

import pytest
import torch

from lab import invoke
from subclass_lab import check_subclass
from subclass_lab._torch import simulated
from subclass_lab.checks import AREAS
from subclass_lab.zoo import NonWrapperTensor, QuantizedTensor, subclass_db
from subclass_lab.zoo.logging_tensor import LoggingTensor

# `make baseline` refreshes it. Another torch has other operators, and other faults of its own.
BASELINE = (
    Path(__file__).with_name("baseline.toml") if torch.__version__.startswith("2.13.") else None
)
CORE = ["serialization", "copy", "cache", "hooks"]
SLOW = {area: [area] for area in ("ops", "compile", "distributed", "libraries")}
SLOW["the rest"] = [area for area in AREAS if area not in (*CORE, *SLOW)]
PARTS = [pytest.param(areas, id=name, marks=pytest.mark.slow) for name, areas in SLOW.items()]


@pytest.mark.parametrize("areas", [pytest.param(CORE, id="core"), *PARTS])
@pytest.mark.parametrize("cls", subclass_db, ids=lambda cls: cls.__name__)
def test_zoo(cls, areas):
    report = check_subclass(cls, only=areas, baseline=BASELINE, jobs=1)
    assert [r for r in report.results if r.change or r.status in ("fail", "warn", "error")] == []


@pytest.mark.slow
@pytest.mark.skipif(bool(simulated.why_impossible()), reason="this torch cannot simulate a device")
@pytest.mark.parametrize("cls", [QuantizedTensor, NonWrapperTensor], ids=lambda cls: cls.__name__)
def test_on_the_simulated_device(cls):
    """A tensor that the lab made on the CPU would show as a finding, or as a cell that is lost."""
    report = check_subclass(cls, skip="ops.opinfo,compile,distributed", device="sim", jobs=1)
    assert [r for r in report.results if r.status in ("fail", "warn", "error")] == []
    assert [r for r in report.results if "on the same device" in r.message] == []


def test_a_cell_that_stops_passing_is_seen(tmp_path):
    only, baseline = "earlier-aliases-see-writes", tmp_path / "baseline.toml"
    accept = "--baseline", baseline, "--update-baseline"
    assert invoke("check", "subclass_lab.zoo:LoggingTensor", "--only", only, *accept).exit_code == 0
    no_views = dataclasses.replace(subclass_db[LoggingTensor], views=False)
    report = check_subclass(no_views, only=only, baseline=baseline)
    assert {result.change for result in report.results} == {"lost"}
