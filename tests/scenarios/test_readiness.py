"""From cells to the table."""

import json

import pytest

from lab import cells, invoke
from subclass_lab import Report, Result
from subclass_lab.reports import html, junit, markdown, readiness
from subclass_lab.runner.readiness import readiness_of
from subclass_lab.vocabulary.cells import matches
from subclass_lab.vocabulary.roles import DATA, FROZEN, Standing
from subclass_lab.vocabulary.workflows import WORKFLOWS

USUAL, UNEVEN = (f"distributed.fsdp2-scenario[variant={name}]" for name in ("usual", "uneven"))
BARE = [f"distributed.fsdp-{name}[shards=even]" for name in ("keeps-the-class", "trains")]
EMPTY = "distributed.fsdp-trains[shards=empty]"
IDS = [USUAL, UNEVEN, *BARE, EMPTY]
SPLIT = {"kind": "raised", "operator": "aten.split.Tensor", "refused": ("aten.split.Tensor",)}
PASS, WRONG, REFUSED = ("pass", {}), ("fail", {"kind": "wrong"}), ("unsupported", SPLIT)


def results(verdicts):
    return tuple(
        Result("S", id, "distributed", status, **{"message": f"seen in {id}"} | more)
        for id, (status, more) in verdicts.items()
    )


def state(verdicts, standing=None, required=()):
    standings = {"S": standing or Standing()}
    return readiness_of(results(verdicts), IDS, standings, required)["S"]["fsdp2"]


@pytest.mark.parametrize(
    ("verdict", "status"),
    [
        (PASS, "works"),
        (("fail", {"kind": "wrong", "known": "accepted"}), "wrong"),
        (("skip", {"cause": "aliasing.in-place-lands"}), "wrong"),
        (("skip", {"cause": "parameter.wraps-an-instance"}), "blocked"),
        (("fail", {"kind": "raised"}), "blocked"),
        (("fail", {"kind": "crash"}), "blocked"),
        (REFUSED, "blocked"),
        (("upstream", {}), "upstream"),
        (("skip", {"cause": "inconclusive"}), "untried"),
        (("error", {}), "untried"),
    ],
)
def test_the_scenario_decides_whatever_the_other_cells_say(verdict, status):
    for others in (PASS, WRONG):
        found = state({USUAL: verdict} | dict.fromkeys(IDS[1:], others))
        assert found["status"] == status
        assert found["needs"] == ["aten.split.Tensor"] * (verdict is REFUSED)
        assert status == "works" or found["reason"] == f"seen in {USUAL}"


def test_a_variant_is_a_caveat():
    [caveat] = state({USUAL: PASS, UNEVEN: REFUSED})["caveats"]
    assert (caveat["variant"], caveat["status"]) == ("uneven shards", "blocked")
    assert state({USUAL: PASS, UNEVEN: ("skip", {})})["caveats"] == []


def test_bare_instances_say_nothing_of_a_class_with_its_own_modules():
    own = Standing(brings=frozenset(["convert"]))
    assert len(state({USUAL: PASS, EMPTY: WRONG})["caveats"]) == 1
    assert state({USUAL: PASS, EMPTY: WRONG}, own)["caveats"] == []
    assert state(dict.fromkeys(BARE, PASS), own)["status"] == "untried"
    assert [state({USUAL: PASS}, one)["route"] for one in (own, None)] == ["own", "stock"]


def test_bare_instances_stand_in_and_the_reason_says_so():
    found = state({USUAL: ("skip", {})} | dict.fromkeys(BARE, PASS))
    assert (found["status"], "judged on bare instances" in found["reason"]) == ("works", True)


@pytest.mark.parametrize("verdicts", [{BARE[0]: PASS}, dict.fromkeys(IDS, ("skip", {}))])
def test_it_does_not_work_without_evidence(verdicts):
    assert state(verdicts)["status"] == "untried"


def test_a_workflow_that_the_role_never_meets_counts_only_if_it_is_required():
    verdicts = {USUAL: ("skip", {})} | dict.fromkeys(BARE, WRONG)
    assert state(verdicts, Standing((DATA,)))["status"] == "not-applicable"
    assert state(verdicts, Standing((DATA,)), ["fsdp2"])["status"] == "wrong"
    assert state(verdicts, Standing((FROZEN, DATA)))["status"] == "wrong"


def test_every_glob_of_a_workflow_names_cells():
    ids = [cell.id for cell in cells(skip=["ops.opinfo"])]
    globs = [glob for workflow in WORKFLOWS.values() for glob in workflow.globs()]
    assert [glob for glob in globs if not any(matches(glob, i) for i in ids)] == []
    in_the_table = {cell.id for cell in cells("readiness")}
    assert {cell.id for cell in cells("*-scenario")} <= in_the_table


def report_of(verdicts, **options):
    ran = results(verdicts)
    return Report({}, ran, readiness=readiness_of(ran, IDS), **options)


@pytest.mark.parametrize("form", [markdown.render, html.render, junit.render, str])
def test_every_format_says_what_is_required(form):
    report = report_of({USUAL: REFUSED}, required=("fsdp2",))
    assert report.exit_code == 1
    assert "fsdp2 is required, but is blocked (needs aten.split.Tensor)" in form(report)


def test_with_strict_a_required_workflow_may_have_no_caveat():
    verdicts = {USUAL: PASS, UNEVEN: REFUSED}
    assert report_of(verdicts, required=("fsdp2",)).exit_code == 0
    strict = report_of(verdicts, required=("fsdp2",), strict=True)
    assert (strict.exit_code, "has a caveat: uneven shards" in str(strict)) == (1, True)


def test_every_status_but_works_shows_its_reason():
    rows = readiness.rows(report_of({USUAL: WRONG}).readiness["S"], 150)
    assert ("wrong", f"fsdp2: seen in {USUAL}") in rows
    assert any(label == "untried" and "left out" in said for label, said in rows)


def test_require(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "check", "subclass_lab.zoo:LoggingTensor", "--only", "autocast,mixed-precision"
    done = invoke(*command, "--require", "amp", "--json", "r.json")
    written = json.loads((tmp_path / "r.json").read_text())["readiness"]["logging_tensor"]
    assert (done.exit_code, written["amp"]["status"]) == (0, "works")
    (tmp_path / "pyproject.toml").write_text('[tool.subclass-lab]\nrequire = ["amp", "ddp"]\n')
    done = invoke(*command)
    assert done.exit_code == 1
    assert "ddp is required, but is untried: this run left out" in done.output
    done = invoke(*command, "--require", "amp,fsdp")
    assert (done.exit_code, "did you mean 'fsdp2'" in done.output) == (2, True)
