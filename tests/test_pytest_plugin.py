import pytest

from lab import TESTS, invoke

pytestmark = pytest.mark.slow

SUITE = """
    from broken.copy import ResultsShareTags
    from broken.serialization import ForgetsTags
    from sound import Sized
    from subclass_lab import SubclassInfo, parametrize_with_checks

    KNOWN = SubclassInfo("known", from_dense=ForgetsTags, expected_failures={"*weights-only": "soon"})
    CELL = "serialization.weights-only[as_param=False,reducer=lab]"
    FIXED = SubclassInfo("fixed", from_dense=Sized, expected_failures={CELL: "was broken"})

    @parametrize_with_checks([Sized, ForgetsTags, KNOWN, FIXED], only=CELL)
    def test_verdicts(case):
        case.run()

    @parametrize_with_checks([Sized, ForgetsTags], only="*flags-survive[*False*torch*pickle]")
    def test_upstream_and_skip(case):
        case.run()

    @parametrize_with_checks([ResultsShareTags], only="*owns-metadata[reducer=lab]")
    def test_warning(case):
        case.run()
"""


def test_verdicts_become_pytest_outcomes(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=2, xfailed=2, skipped=1, warnings=1)
    result.stdout.fnmatch_lines(["path: .tags[[]0]", "fix: Carry the data*", "*now passes*"])


def test_isolation_survives_a_segfault(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}:{TESTS / 'runner'}")
    pytester.makepyfile(
        """
        from hazards import Segfaults
        from subclass_lab import parametrize_with_checks

        @parametrize_with_checks([Segfaults], only="shallow-copy-equal,clone-equal")
        def test_subclass(case):
            case.run()
        """
    )
    pytester.runpytest_subprocess("--lab-isolate").assert_outcomes(passed=4, failed=4)


GATED = """
    import os
    from sound import Measured
    from subclass_lab import parametrize_with_checks

    class Mine(Measured):
        def clone(self):
            result = super().clone()
            result.unit = os.environ.get("UNIT", self.unit)
            return result

    @parametrize_with_checks([Mine], only="copy.clone-equal,copy.shallow-copy-equal,prints")
    def test_subclass(case):
        case.run()
"""


def test_a_baseline_under_xdist(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    monkeypatch.setenv("UNIT", "lost")
    pytester.makepyfile(test_gated=GATED)
    pytester.makepyprojecttoml(
        '[tool.pytest.ini_options]\n[tool.subclass-lab]\nbaseline = "b.toml"'
    )
    accept = ["--lab-baseline", "b.toml", "--lab-update-baseline", "--strict-markers"]
    pytester.runpytest_subprocess("-n2", *accept).assert_outcomes(passed=6, xfailed=4)
    written = (pytester.path / "b.toml").read_text()
    pytester.runpytest_subprocess("-m", "lab_copy").assert_outcomes(passed=4, xfailed=4)

    command = ["check", "test_gated.py", "--only", "clone-equal,shallow-copy-equal,prints"]
    assert invoke(*command, "--baseline", "same.toml", "--update-baseline").exit_code == 0
    assert (pytester.path / "same.toml").read_text() == written

    monkeypatch.delenv("UNIT")
    stale = pytester.runpytest_subprocess()
    stale.assert_outcomes(passed=6, failed=4)
    stale.stdout.fnmatch_lines(["*--lab-update-baseline*"])


def test_a_bad_baseline_is_one_error(pytester):
    result = pytester.runpytest_subprocess("--lab-baseline", "missing.toml")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*there is no baseline*missing.toml*"])


def test_a_project_that_does_not_use_the_lab_is_left_alone(pytester):
    pytester.makepyprojecttoml("[tool.subclass-lab]\nnonsense = 1")
    pytester.makepyfile(
        """
        import sys

        def test_little_is_loaded():
            ours = {name.partition(".")[2] for name in sys.modules if name.startswith("subclass_lab")}
            assert ours == {"", "pytest_plugin", "vocabulary", "vocabulary.areas"}
            assert "torch" not in sys.modules
        """
    )
    result = pytester.runpytest_subprocess("-W", "error")
    result.assert_outcomes(passed=1)
    assert "subclass-lab =" not in result.stdout.str()


def test_a_missing_baseline_names_pytests_own_flag(pytester):
    done = pytester.runpytest("--lab-baseline", "absent.toml")
    done.stderr.fnmatch_lines(["*no baseline*; --lab-update-baseline writes one"])
