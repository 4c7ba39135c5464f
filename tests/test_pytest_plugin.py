from lab import TESTS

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
    result.stdout.fnmatch_lines(["path: .tags[[]0]", "fix: Keep the state*", "*now passes*"])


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
