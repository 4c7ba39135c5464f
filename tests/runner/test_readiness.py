import json

import pytest

from lab import cells, invoke
from subclass_lab import Report, Result
from subclass_lab.reports import html, junit, markdown
from subclass_lab.runner.readiness import readiness_of
from subclass_lab.vocabulary.cells import matches
from subclass_lab.vocabulary.workflows import RESTS_ON, WORKFLOWS

IDS = ["distributed.fsdp-trains[shards=even]", "distributed.fsdp-trains[shards=empty]"]
SPLIT = {"kind": "raised", "operator": "aten.split.Tensor", "refused": ("aten.split.Tensor",)}


def results(*verdicts):
    pairs = zip(IDS, verdicts, strict=False)
    return tuple(Result("S", i, "distributed", status, **more) for i, (status, more) in pairs)


@pytest.mark.parametrize(
    ("second", "status"),
    [
        (("pass", {}), "works"),
        (("skip", {}), "works"),
        (("skip", {"cause": "aliasing.in-place-lands"}), "wrong"),
        (("skip", {"cause": "not run"}), "untried"),
        (("fail", {"kind": "wrong", "known": "accepted"}), "wrong"),
        (("fail", SPLIT | {"refused": ()}), "wrong"),
        (("fail", SPLIT), "blocked"),
        (("unsupported", SPLIT), "blocked"),
        (("upstream", {}), "upstream"),
        (("error", {}), "untried"),
    ],
)
def test_a_workflow_is_as_good_as_its_worst_cell(second, status):
    state = readiness_of(results(("pass", {}), second), IDS)["S"]["fsdp2"]
    assert (state["status"], state["needs"]) == (
        status,
        ["aten.split.Tensor"] * (status == "blocked"),
    )


def test_it_does_not_work_without_evidence():
    for some in (results(("pass", {})), results(("skip", {}), ("skip", {}))):
        assert readiness_of(some, IDS)["S"]["fsdp2"]["status"] == "untried"
    ids = ["autograd.accumulates", "parameter.optimizer-moves-the-value"]
    frozen = [Result("S", i, "a", status) for i, status in zip(ids, ("pass", "skip"), strict=True)]
    assert readiness_of(frozen, ids)["S"]["training"]["status"] == "untried"


def test_it_says_which_cells_did_not_apply():
    some = results(("pass", {}), ("skip", {"message": "it takes one shape"}))
    state = readiness_of(some, IDS)["S"]["fsdp2"]
    assert state["reason"] == "1 of its 2 cells do not apply: it takes one shape"


def test_training_on_ranks_is_no_better_than_on_one():
    step = Result("S", "parameter.optimizer-moves-the-value[optimizer=sgd]", "a", "fail", "wrong")
    ran = (*results(("pass", {}), ("pass", {})), step)
    assert readiness_of(ran, IDS)["S"]["fsdp2"]["status"] == "wrong"


def test_every_glob_of_a_workflow_names_cells():
    ids = [cell.id for cell in cells(skip=["ops.opinfo"])]
    globs = [glob for globs in (*WORKFLOWS.values(), *RESTS_ON.values()) for glob in globs]
    assert [glob for glob in globs if not any(matches(glob, i) for i in ids)] == []


@pytest.mark.parametrize("form", [markdown.render, html.render, junit.render, str])
def test_every_format_says_what_is_required(form):
    ran = results(("pass", {}), ("unsupported", SPLIT))
    report = Report({}, ran, readiness=readiness_of(ran, IDS), required=("fsdp2",))
    assert report.exit_code == 1
    assert "fsdp2 is required, but is blocked (needs aten.split.Tensor)" in form(report)


def test_require(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "check", "subclass_lab.zoo:LoggingTensor", "--only", "autocast,mixed-precision"
    done = invoke(*command, "--require", "amp", "--json", "r.json")
    assert (done.exit_code, "works    amp" in done.output) == (0, True)
    written = json.loads((tmp_path / "r.json").read_text())["readiness"]["logging_tensor"]
    assert written["amp"] == {"status": "works", "needs": []}
    (tmp_path / "pyproject.toml").write_text('[tool.subclass-lab]\nrequire = ["amp", "ddp"]\n')
    done = invoke(*command)
    assert done.exit_code == 1
    assert "ddp is required, but is untried: this run left out 3 of its 3 cells" in done.output
    done = invoke(*command, "--require", "amp,fsdp")
    assert (done.exit_code, "did you mean 'fsdp2'" in done.output) == (2, True)
