"""Harm, headings, owners, and what is made of them."""

import dataclasses
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from broken.handlers import DropsABiasByKeyword
from broken.parameter import CopiesItsWholeDict, DetachAddsOne
from broken.serialization import ForgetsTags
from formats import Coded
from lab import TESTS, invoke, judged
from subclass_lab import Report, Result, SubclassInfo, check_subclass
from subclass_lab.diagnosis.headings import heading_of
from subclass_lab.reports import annotations, bug_reports, html, markdown, summary, terminal
from subclass_lab.results import findings
from subclass_lab.vocabulary.outcomes import Outcome

SPREADS, WRAPS = "parameter.does-not-spread", "parameter.wraps-an-instance[requires_grad=False]"
AS_DATA = SubclassInfo("data", from_dense=DetachAddsOne, role="data")


def finding(name="copy.a", harm="high", **more):
    fields = {"kind": "wrong", "message": "seen", "heading": f"`{name}()` is off", "cause": name}
    return Result("S", name, "copy", more.pop("status", "fail"), **fields | more, harm=harm)


def shown(report, verbose=False):
    console = Console(file=io.StringIO(), width=120)
    terminal.show_report(report, console, verbose)
    return console.file.getvalue()


def test_a_wrong_value_is_high_and_a_broken_contract_low():
    [wrong], [contract] = judged(DetachAddsOne, WRAPS), judged(CopiesItsWholeDict, SPREADS)
    assert [(r.status, r.harm) for r in (wrong, contract)] == [("fail", "high"), ("fail", "low")]


def test_a_call_that_the_role_never_makes_is_low_unless_its_handler_is_wrong():
    cell = "module.data-assignment[pair=instance,via=data]"

    roles = SubclassInfo("data", from_dense=Coded, role="data"), Coded
    assert [result.harm for one in roles for result in judged(one, cell)] == ["low", "high"]
    assert [result.harm for result in judged(AS_DATA, WRAPS)] == ["high"]


@pytest.mark.parametrize(
    ("ending", "message", "heading"),
    [
        (
            "wrong",
            "`F.linear(p, x, bias=b)`, with x = <instance [32, 64]>, b = <plain [32], float32>: "
            "expected 5.471839, got 19.905167 at [0, 0]; 96 of 96 differ; underneath, it is off",
            "`F.linear(p, x, bias=b)` gives 19.91, not 5.472 (96 of 96 differ)",
        ),
        (
            "wrong",
            "`x.t()`: expected 1.0000001, got 1.0000002",
            "`x.t()` gives 1.0000002, not 1.0000001",
        ),
        ("raised", "KeyError: 'dtype' (in x.to(x))", "`x.to(x)` raises KeyError: 'dtype'"),
        (
            "raised",
            "KeyError: 1 (in `x[0]`, with x = <instance [2, 3]>)",
            "`x[0]` raises KeyError: 1",
        ),
        ("raised", "on rank 1 of 2: KeyError: 1", "`mm` raises KeyError: 1"),
        ("crash", "the process was killed", "`mm`: the process was killed"),
        (
            "raised",
            "IndexError: no (in `x[[]]`, with x = collate([<instance [2, 3]>, it.clone()]))",
            "`x[[]]`, for x = collate(...), raises IndexError: no",
        ),
    ],
)
def test_a_heading_is_the_call_and_its_symptom(ending, message, heading):
    assert heading_of(Outcome(ending, message), None, "mm") == heading


def test_a_symptom_that_leaves_the_call_open_is_followed_by_the_rule():
    [result] = judged(CopiesItsWholeDict, SPREADS)
    assert (
        result.heading
        == "`x * 2` is a Parameter (due: what is computed from a Parameter is not a Parameter)"
    )


def test_a_wrong_handler_gets_its_call_its_line_and_no_advice_that_fits_any_bug():
    [result] = judged(DropsABiasByKeyword, "handlers.agrees-with-plain[handler=F.linear]")
    assert result.heading.startswith("`F.linear(") and "bias=" in result.heading
    assert (result.fix, "broken/handlers.py:" in result.location) == (None, True)


def test_a_finding_with_no_line_names_what_the_class_lacks():

    [result] = judged(Coded, "module.data-assignment[pair=instance,via=data]")
    assert (result.location, result.missing) == (None, "`data`")


def test_the_worst_come_first_and_a_long_report_stays_short():
    lows = [finding(f"copy.low-{n}", "low") for n in range(60)]
    raised = [finding(f"copy.raises-{n}", kind="raised", fix="Mend it. " * 30) for n in range(20)]
    product = finding("copy.product", operator="aten.mm.default", base="EncodedTensor")
    report = Report({}, (*lows, *raised, finding(), product))
    assert [group[0].id for group in findings(report.results)[:2]] == ["copy.product", "copy.a"]
    text = shown(report)
    assert text.count("\n") <= 120
    assert all(one.heading in text for one in raised)
    assert (text.count("EncodedTensor"), text.splitlines()[-1]) == (
        1,
        "82 findings: 22 high, 60 low.",
    )
    assert all(one.heading in shown(report, verbose=True) for one in lows)


def test_a_warning_with_the_cause_of_a_known_failure_is_no_finding_of_its_own():
    known = finding(known="accepted")
    sections = summary.sections(
        Report({}, (known, finding("copy.b", "low", status="warn", cause="copy.a")))
    )
    assert (sections.low, [len(group) for group in sections.known]) == ([], [2])


@pytest.mark.parametrize("form", [markdown.render, html.render, shown])
def test_a_known_fault_of_torch_stays_torchs(form):
    known = finding(status="upstream", kind="crash", known="in the baseline", owner="torch")
    assert "S, crashes" not in form(Report({}, (known,), baseline="b.toml"))


@pytest.mark.parametrize(
    ("fail_on", "failing"),
    [((), "abcd"), (("high",), "ac"), (("own",), "ab"), (("high", "own"), "a")],
)
def test_fail_on(fail_on, failing):
    kinds = {"a": ("high", None), "b": ("low", None), "c": ("high", "ao"), "d": ("low", "ao")}
    results = tuple(finding(name, harm, owner=owner) for name, (harm, owner) in kinds.items())
    assert "".join(r.id for r in Report({}, results, fail_on=fail_on).failures) == failing


def test_fail_on_from_the_command_the_configuration_and_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "check", "broken.parameter:CopiesItsWholeDict", "--only", SPREADS
    assert [invoke(*command, *more).exit_code for more in ([], ["--fail-on", "high"])] == [1, 0]
    done = invoke(*command, "--fail-on", "severe")
    assert (done.exit_code, "got 'severe'" in done.output) == (2, True)
    (tmp_path / "pyproject.toml").write_text('[tool.subclass-lab]\nfail-on = "high"\n')
    assert invoke(*command).exit_code == 0
    assert check_subclass(CopiesItsWholeDict, only=SPREADS, fail_on="high").ok


@pytest.mark.slow
def test_fail_on_in_pytest(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "from broken.parameter import CopiesItsWholeDict\n"
        "from subclass_lab import parametrize_with_checks\n"
        f"@parametrize_with_checks([CopiesItsWholeDict], only={SPREADS!r})\n"
        "def test_it(case):\n    case.run()\n"
    )
    command = [sys.executable, "-m", "pytest", "--lab-fail-on", "high"]
    env = os.environ | {"PYTHONPATH": str(TESTS)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, "1 xfailed" in done.stdout) == (0, True)


class OnAnotherPackage(ForgetsTags):
    pass


def test_a_line_in_a_base_of_another_package_is_that_packages(tmp_path):
    only = "serialization.weights-only[as_param=False,reducer=torch]"
    assert [result.owner for result in judged(ForgetsTags, only)] == [None]
    report = check_subclass(OnAnotherPackage, only=only)
    assert ([r.owner for r in report.failures], len(summary.sections(report).inherited)) == (
        ["broken"],
        1,
    )
    baseline = tmp_path / "b.toml"
    entry = '[[known]]\nsubject = "OnAnotherPackage"\nowner = "broken"\nids = ["*"]\n'
    baseline.write_text(f"version = 1\n\n{entry}")
    assert check_subclass(OnAnotherPackage, only=only, baseline=baseline, update_baseline=True).ok
    assert (entry in baseline.read_text(), baseline.read_text().count("[[known]]")) == (True, 1)
    baseline.write_text(baseline.read_text().replace('"broken"', '"another"'))
    assert not check_subclass(OnAnotherPackage, only=only, baseline=baseline).ok


@pytest.mark.slow
def test_a_high_finding_gets_a_bug_report_and_a_low_one_none(tmp_path):
    subjects = [DetachAddsOne, CopiesItsWholeDict]
    report = check_subclass(subjects, only=[WRAPS, SPREADS], repro_dir=tmp_path)
    assert {(r.harm, bool(r.bug_report)) for r in report.failures} == {
        ("high", True),
        ("low", False),
    }
    high = next(result for result in report.failures if result.bug_report)
    page = Path(high.bug_report).read_text()
    assert Path(high.repro).read_text().strip() in page
    assert all(text in page for text in ("AssertionError", "(exit status 1)", "\ntorch 2."))


HOSTILE = "``` <b>@me</b> 100%\n::error::mine \x1b[2J"


def test_users_text_stays_text_in_a_bug_report():
    result = finding(heading=HOSTILE, message=HOSTILE)
    title, rest = bug_reports.render(result, HOSTILE, HOSTILE, "").split("\n", 1)
    assert not {*"<@`\x1b"} & {*title}
    assert bug_reports.render(finding(), "", "", "").startswith("# S: `copy.a()` is off")
    assert (rest.count("\n````\n"), "\x1b" in rest) == (3, False)


def test_annotations(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path.parent))
    (tmp_path / "mine.py").touch()
    ours = finding(heading="a, b: c", message=HOSTILE, location="mine.py:7: x")
    report = Report(
        {}, (ours, finding("copy.b", "low", location="torchao/a.py:1: y")), fail_on=["high"]
    )
    with annotations.annotating(report):
        print("::error::from the report")
    stop, _, resume, first, second = capsys.readouterr().out.splitlines()
    assert resume == f"::{stop.removeprefix('::stop-commands::')}::"
    assert first.startswith(f"::error file={tmp_path.name}/mine.py,line=7,title=S%3A a%2C b%3A c::")
    assert ("100%25%0A::error" in first, second.startswith("::warning title=")) == (True, True)


@pytest.fixture(scope="module")
def of_ci():
    return check_subclass(ForgetsTags, only="serialization.weights-only")


def accepting(report, tmp_path):
    (tmp_path / "r.json").write_text(report if isinstance(report, str) else report.to_json())
    return invoke("accept", tmp_path / "r.json", "--baseline", tmp_path / "b.toml")


def test_accept_writes_what_an_update_would(of_ci, tmp_path):
    assert accepting(of_ci, tmp_path).exit_code == 0
    options = {"only": "serialization.weights-only", "baseline": tmp_path / "direct.toml"}
    compared = check_subclass(ForgetsTags, update_baseline=True, **options)
    assert (tmp_path / "b.toml").read_text() == (tmp_path / "direct.toml").read_text()
    (tmp_path / "b.toml").unlink()
    accepting(compared, tmp_path)  # whose results are all known
    assert (tmp_path / "b.toml").read_text() == (tmp_path / "direct.toml").read_text()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda r: dataclasses.replace(r, complete=False), "interrupted"),
        (
            lambda r: dataclasses.replace(r, environment={"torch": "2.7.1", "device": "cpu"}),
            "torch 2.7.1",
        ),
        (
            lambda r: dataclasses.replace(r, environment={"torch": "2.6.0", "device": "cuda"}),
            "on cuda",
        ),
        (lambda r: dataclasses.replace(r, searches={"S": {}}), "`fuzz`"),
        (lambda r: json.dumps({"a": 1}), "is not a report"),
    ],
)
def test_accept_refuses_and_leaves_the_baseline(of_ci, tmp_path, change, cause):
    text = 'version = 1\n[[passed]]\nsubject = "ForgetsTags"\ntorch = "2.6"\ndevice = "cpu"\nids = []\n'
    (tmp_path / "b.toml").write_text(text)
    done = accepting(change(of_ci), tmp_path)
    assert (done.exit_code, cause in done.output) == (2, True)
    assert (tmp_path / "b.toml").read_text() == text
