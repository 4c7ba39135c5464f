"""The lab finds nothing in classes on the bases."""

from pathlib import Path

import pytest
import torch

import on_bases
from lab import judged
from subclass_lab import SubclassInfo, check_subclass
from subclass_lab.checks import AREAS
from subclass_lab.subject import targets

EXAMPLES = Path(__file__).parents[2] / "examples" / "on_the_bases.py"
READY = {"ddp": "distributed", "fsdp2": "distributed", "dcp": "distributed"}
READY |= {"compile": "compile", "offload": "libraries", "lora": "libraries"}
PARTS = {area: [area] for area in ("ops", "compile", "distributed")}
PARTS["libraries"] = ["devices", "libraries"]
PARTS["the rest"] = [area for area in AREAS if area not in (*PARTS, "devices")]


def problems(results):
    return [r for r in results if r.status in ("fail", "warn", "error") or r.avoidable]


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", ["Int8", "Measured", "Audio"])
def test_the_examples(name, part):
    [address] = targets.resolve(f"{EXAMPLES}:{name}")
    report = check_subclass(targets.load(address), only=PARTS[part], jobs=1)
    assert problems(report.results) == []
    if name != "Audio" and torch.__version__ >= "2.13":
        needed = [workflow for workflow, area in READY.items() if area == part]
        assert [w for w in needed if report.readiness[name][w]["status"] != "works"] == []


@pytest.mark.parametrize("name", ["TensorScaled", "Stochastic", "Packed"])
def test_other_formats(name):
    cls = getattr(on_bases, name)
    info = SubclassInfo(name, None, False, from_dense=cls, shapes=[(8, 16)])
    assert problems(judged(info, "copy", "aliasing", "parameter", "metadata")) == []


@pytest.mark.parametrize("cls", [on_bases.Tagged, on_bases.WrappedTagged])
def test_mutable_fields(cls):
    assert problems(judged(cls, "copy", "metadata", "compile.no-needless-recompile")) == []
