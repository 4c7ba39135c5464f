"""A line of torch that breaks turns the zoo's baseline red."""

import importlib
import inspect
from pathlib import Path

import pytest
import torch

from lab import altered_torch, read_results, run_command
from regressions import REGRESSIONS, STORAGE, TENSOR

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="they are lines of 2.13"),
]
BASELINE = Path(__file__).with_name("baseline.toml")


def changes_with(module, old, new, subject, only, folder):
    """The exit status, and the cells that are not as the baseline says."""
    assert inspect.getsource(importlib.import_module(module)).count(old) == 1
    target = subject if ":" in subject else f"subclass_lab.zoo:{subject}"
    options = "--only", only, "--baseline", BASELINE, "--json", "report.json", "-j1"
    done = run_command("check", target, *options, cwd=folder, **altered_torch([module, old, new]))
    return done.returncode, [
        r["id"] for r in read_results(folder / "report.json") if r.get("change")
    ]


@pytest.mark.parametrize("name", REGRESSIONS)
def test_a_regression_is_noticed(name, tmp_path):
    status, changed = changes_with(*REGRESSIONS[name], tmp_path)
    print(changed)
    assert (status, bool(changed)) == (1, True)


def test_a_harmless_edit_is_not(tmp_path):
    edit = TENSOR, "return _convert(ret, cls)", "return _convert(ret, cls=cls)"
    assert changes_with(*edit, STORAGE, "metadata", tmp_path) == (0, [])
