"""Every check catches a broken subclass, with a script that passes once the class is mended."""

import re
import subprocess
import sys

import pytest
import torch

from broken import CAUGHT_BY, parent_of
from lab import TESTS, cell_behind, executor_of, judged, require_a_sound_torch, statuses
from sound import Labelled
from subclass_lab._torch import shell
from subclass_lab.checks import CHECKS
from subclass_lab.results import FINDINGS

CLASSES = [(check, cls) for check, cls in CAUGHT_BY if isinstance(cls, type)]
PATCHES_OF_TORCH = [pair for pair in CAUGHT_BY if pair not in CLASSES]
OF_WRAPPERS = r"__torch_dispatch__|aten\.|_to_copy|return_and_correct|_make_wrapper|decompose"
OF_WRAPPERS += "|__tensor_(un)?flatten__"
# These start processes or run long loops, again for each script.
SLOW = re.compile("-scenario|another-process|share-memory|memory-stays-flat|loops-hold-one-step")


def named(value):
    return getattr(value, "__name__", value)


def test_every_check_has_a_broken_subclass():
    assert {check.partition("[")[0] for check, _ in CAUGHT_BY} == set(CHECKS)


@pytest.mark.parametrize(("check", "patch"), PATCHES_OF_TORCH, ids=named)
def test_check_catches_a_broken_torch(check, patch, monkeypatch):
    assert statuses(torch.Tensor, check) == {"pass"}
    patch(monkeypatch)
    assert "fail" in statuses(torch.Tensor, check)


@pytest.mark.parametrize(
    ("check", "cls"),
    [
        pytest.param(check, cls, marks=[pytest.mark.slow] if SLOW.search(check) else [])
        for check, cls in CLASSES
    ],
    ids=named,
)
def test_check_catches(check, cls, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    finding = first_finding(check, cls)
    if not shell.has_dispatch(cls) and finding.status != "upstream":
        assert not re.search(OF_WRAPPERS, finding.fix or "")

    cell = cell_behind(cls, finding)
    host = executor_of(cls).for_cell(cell)
    is_copied = cell.ranks or cell.conduct.is_scenario
    script = host.call("whole_script" if is_copied else "script", cell, timeout=200)
    assert script.count("\n") < (200 if is_copied else 80)
    allowed = ["reducers"] * (cell.reducer == "lab" or "the-lab" in check)
    allowed += ["simulated_device"] * cell.conduct.may_simulate
    ours = set(re.findall(r".*\bsubclass_lab\b.*", script))
    assert ours <= {f"from subclass_lab import {name}" for name in allowed}
    failure = failure_of(host, script, tmp_path)
    assert failure == "AssertionError" if is_copied else failure

    fixed = getattr(cls, "fixed", parent_of(cls))
    imported = f"from {fixed.__module__} import {fixed.__name__} as {cls.__name__}"
    mended = script.replace(f"from {cls.__module__} import {cls.__name__}", imported)
    torch.compiler.reset()
    assert failure_of(host, mended, tmp_path) is None


def first_finding(check, cls):
    """Where a control fails a cell too, the most that a check can say is "upstream"."""
    for result in judged(cls, check):
        if result.status in FINDINGS and statuses(parent_of(cls), result.id) == {"pass"}:
            return result
    require_a_sound_torch(parent_of(cls), check)
    pytest.fail(f"{check} finds nothing in {cls.__name__}")


def failure_of(host, script, tmp_path):
    if "in_new_process(" in script:  # which only a file of its own can start
        (tmp_path / "script.py").write_text(script)
        command, env = [sys.executable, tmp_path / "script.py"], {"PYTHONPATH": TESTS}
        done = subprocess.run(command, capture_output=True, env=env)
        return done.stderr if done.returncode else None
    outcome = host.call("outcome_of", script, timeout=200)
    return outcome.message if outcome.failed else None


def test_only_checks_of_wrappers_name_their_protocols_to_everyone():
    naming = [check.id for check in CHECKS.values() if re.search(OF_WRAPPERS, check.fix)]
    assert statuses(Labelled, *naming) == {"skip"}
