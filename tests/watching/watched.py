"""Running a program under `watch`."""

import pytest

from subclass_lab import watch


@pytest.fixture(autouse=True)
def scripts_stay_here(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def watched(program, *args, folder=None, **options):
    with watch(repro_dir=folder) as run:
        program(*args, **options)
    return run.report


def flagged(report):
    return {r.operator: r.status for r in report.results if r.status not in ("pass", "skip")}


def compared(report):
    return {r.operator for r in report.results if r.status == "pass"}
