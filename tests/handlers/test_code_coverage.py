"""What ran of a class's code: in each report, as a gate, and against a baseline."""

import json
import sys

import coverage
import jsonschema
import pytest

import subclass_lab
import tabled
from lab import TESTS, invoke, judged
from subclass_lab import check_subclass
from subclass_lab.reports import stored

SOURCE = """\
import tabled
from tabled import aten, with_handler

def rows(x, *args):
    if x.shape == (7, 7):  # <b>never</b>
        return None
    if x.shape == (9, 9):  # pragma: no cover
        return None
    return tabled.rows(x, *args)

def unrelated():
    return 1

class Own(tabled.Tabled):
    operators = {aten.slice.Tensor: rows, aten.detach.default: tabled.Tabled.operators[aten.detach.default]}
    functions = {}

    def summary(self, names: dict):
        return 0
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(SOURCE)
    return tmp_path / "own.py"


def check(*options):
    return invoke("check", "own.py:Own", "--only", "handlers.agrees-with-plain", *options)


def test_every_format_says_what_never_ran(own):
    done = check("--json", "r.json", "--markdown", "r.md", "--html", "r.html", "--min-coverage", 50)
    assert done.exit_code == 0
    document = json.loads(own.with_name("r.json").read_text())
    schema = TESTS.parent / subclass_lab.__name__ / "report.schema.json"
    jsonschema.validate(document, json.loads(schema.read_text()))
    measured = document["code_coverage"]["Own"]
    assert (measured["lines"], measured["ran"]) == (4, 2)
    assert [(one["function"], one["location"], one["hint"]) for one in measured["unreached"]] == [
        ("Own.summary", "own.py:19", "nothing called it; a `use` that does would"),
        ("the handler of aten.slice.Tensor", "own.py:6", "it needs `x.shape == (7, 7)`"),
    ]
    page = own.with_name("r.html").read_text()
    for text in (done.output, own.with_name("r.md").read_text(), page):
        assert "2 of its 4 lines ran (50%)" in text
        assert "own.py:6: it needs" in text
    assert '<div class="missed"><span>!6</span>        return None</div>' in page
    assert "<b>never</b>" not in page
    assert stored.load(own.with_name("r.json")).code_coverage == document["code_coverage"]


def test_the_gate(own):
    done = check("--min-coverage", 51)
    assert done.exit_code == 1
    assert "Own: 2 of its 4 lines ran (50%), and 51% must" in done.output
    assert "from 0 to 100" in check("--min-coverage", 101).output


def test_the_gate_for_a_class_with_no_source():
    scope = {"tabled": tabled}
    exec("class Typed(tabled.Tabled):\n def summary(self): return 0", scope)
    only = "handlers.*[handler=aten.t.default]"
    assert check_subclass(scope["Typed"], only=only).code_coverage == {}
    report = check_subclass(scope["Typed"], only=only, min_coverage=10)
    assert report.exit_code == 2
    assert "has no source file" in str(report)


@pytest.mark.slow
def test_a_baseline_misses_a_lost_handler_and_takes_a_new_one_quietly(own):
    assert check("--baseline", "b.toml", "--update-baseline").exit_code == 0
    more = "aten.t.default: tabled.Tabled.operators[aten.t.default], aten.mm.default: lambda a, b: tabled.require(0), "
    own.write_text(SOURCE.replace("operators = {", "operators = {" + more))
    done = check("--baseline", "b.toml", "--strict")
    assert (done.exit_code, "nreviewed" in done.output) == (0, False)

    own.write_text(SOURCE.replace("aten.slice.Tensor: rows, ", ""))
    assert check("--baseline", "b.toml", "--json", "r.json").exit_code == 1
    changes = {r.id: r.change for r in stored.load(own.with_name("r.json")).results if r.change}
    assert changes == {"handlers.agrees-with-plain[handler=aten.slice.Tensor]": "lost"}
    assert check("--baseline", "b.toml", "--update-baseline").exit_code == 0
    assert "slice" not in own.with_name("b.toml").read_text()


@pytest.mark.slow
def test_a_users_own_coverage_goes_on():
    measured = coverage.Coverage(data_file=None, config_file=False, include=[tabled.__file__])
    with measured.collect():
        tracer = sys.gettrace()
        [result] = judged(tabled.info_of(tabled.Tabled), "ops.opinfo[op=cat]")
        assert sys.gettrace() is tracer
    assert result.status == "pass"
    assert tabled.cat.__code__.co_firstlineno + 1 in measured.get_data().lines(tabled.__file__)


@pytest.mark.slow
def test_under_pytest_one_case_shows_every_failing_handler(pytester):
    pytester.makepyfile("""
        from broken.handlers import ForgetsNegativeDimensions, ForgetsTheShift
        from subclass_lab import parametrize_with_checks

        class Both(ForgetsNegativeDimensions):
            functions = ForgetsTheShift.functions

        @parametrize_with_checks(Both, only="handlers.*[handler=F.linear],handlers.*slice*")
        def test(case):
            case.run()
    """)
    outcome = pytester.runpytest_inprocess()
    outcome.assert_outcomes(failed=1)
    outcome.stdout.fnmatch_lines(["*handler=F.linear]", "*handler=aten.slice.Tensor]"])
    pytester.runpytest_inprocess("--lab-baseline=b.toml", "--lab-update-baseline").assert_outcomes(
        xfailed=1
    )
    pytester.runpytest_inprocess("--lab-baseline=b.toml").assert_outcomes(xfailed=1)
