"""JUnit XML: a suite for each subject and a case for each cell. What fails the run fails here."""

import io

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from subclass_lab.reports import summary
from subclass_lab.results import Report, Result, explain, unmet
from subclass_lab.vocabulary.words import printable, stale_message


def render(report: Report) -> str:
    failures = set(report.failures)
    cases: dict[str, list[TestCase]] = {}
    for result in report.results:
        cases.setdefault(result.subject, []).append(_case(result, result in failures))
    for subject, globs in report.stale.items():
        cases[subject] += [_problem(subject, g, Failure(stale_message(g))) for g in globs]
    for subject, problem in unmet(report):
        cases[subject].append(
            _problem(subject, problem.partition(",")[0], Failure(printable(problem)))
        )
    if report.exit_code == 2 and not any(result.status == "error" for result in failures):
        error = Error("; ".join(summary.errors(report)))
        cases["subclass-lab"] = [_problem("subclass-lab", "run", error)]
    document = JUnitXml("subclass-lab")
    for subject, members in cases.items():
        suite = TestSuite(printable(subject))
        for name, value in report.environment.items():
            suite.add_property(name, printable(value))
        suite.add_testcases(members)
        document.add_testsuite(suite)
    document.update_statistics()
    buffer = io.BytesIO()
    document.write(buffer)
    return buffer.getvalue().decode() + "\n"


def _problem(subject: str, name: str, outcome: Failure | Error) -> TestCase:
    case = TestCase(printable(name), printable(subject))
    case.result = [outcome]
    return case


def _case(result: Result, fails: bool) -> TestCase:
    case = TestCase(result.id, printable(f"{result.subject}.{result.area}"))
    harm = f" ({result.harm})" if result.harm and not result.known else ""
    message = printable(f"{summary.badge(result).lower()}{harm}: {result.known or result.message}")
    if fails:
        outcome = (Error if result.status == "error" else Failure)(message, result.kind)
        outcome.text = printable(explain(result))
        case.result = [outcome]
    elif result.status != "pass":
        case.result = [Skipped(message)]
    return case
