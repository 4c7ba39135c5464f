import dataclasses
import json
import os
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import pytest
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from subclass_lab import Report, Result
from subclass_lab.baseline import comparing, document, expected, updating
from subclass_lab.baseline.globs import Catalogue, packed
from subclass_lab.results import Kind, LabError

A, B, C, D = IDS = [f"copy.x[p={p},q={q}]" for p in "12" for q in "ab"]
UPPER, LOWER, OTHER = "ops.opinfo[op=T]", "ops.opinfo[op=t]", "cache.y"
IDS += [UPPER, LOWER, OTHER]
GOLDEN = Path(__file__).parent / "golden" / "baseline-v1.toml"


def report(verdicts, subject="S", torch="2.13.0+cpu", device="cpu", strict=False):
    """A verdict is a status, and maybe a kind after a space."""
    results = [
        Result(subject, i, i.partition(".")[0], *verdict.split(), message="seen")
        for i, verdict in verdicts.items()
    ]
    return Report({"torch": torch, "device": device}, tuple(results), strict=strict)


class File:
    def __init__(self, path):
        self.path = path

    def accept(self, verdicts, ids=IDS, **options):
        updating.update(self.path, report(verdicts, **options), Catalogue(ids))
        return self.path.read_text()

    def changes(self, verdicts, ids=IDS, **options):
        judged = comparing.compared(
            report(verdicts, **options), document.load(self.path), Catalogue(ids)
        )
        changes = {result.id: result.change for result in judged.results if result.change}
        assert (judged.exit_code == 1) == bool(changes)
        return changes

    def edit(self, old, new):
        text = self.path.read_text()
        assert old in text
        self.path.write_text(text.replace(old, new, 1))


@pytest.fixture
def file(tmp_path):
    return File(tmp_path / "baseline.toml")


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ("pass", "fail wrong", "new"),
        ("pass", "upstream raised", "new"),
        ("skip", "fail raised", "new"),
        ("pass", "warn wrong", None),
        ("pass", "skip", "lost"),
        ("pass", "unsupported", "lost"),
        ("skip", "unsupported", None),
        ("skip", "pass", None),
        ("fail raised", "fail raised", None),
        ("fail raised", "fail wrong", "worse"),
        ("fail raised", "fail crash", "worse"),
        ("fail wrong", "fail raised", None),
        ("fail timeout", "fail crash", None),
        ("upstream wrong", "fail wrong", "worse"),
        ("fail wrong", "upstream wrong", None),
        ("fail wrong", "unsupported", None),
        ("fail wrong", "pass", "fixed"),
    ],
)
def test_what_counts_as_a_change(file, before, after, change):
    file.accept({A: before, B: "pass"})
    assert file.changes({A: after, B: "pass"}).get(A) == change
    file.accept({A: after, B: "pass"})
    assert file.changes({A: after, B: "pass"}) == {}


def test_a_warning_counts_when_strict(file):
    file.accept({A: "pass"})
    assert file.changes({A: "warn wrong"}, strict=True) == {A: "new"}
    file.accept({A: "warn wrong"}, strict=True)
    assert file.changes({A: "warn wrong"}, strict=True) == {}


def test_the_file(file):
    text = file.accept(
        dict.fromkeys(IDS, "pass") | {A: "fail wrong", C: "fail wrong", UPPER: "skip"}
    )
    assert_expected_inline(
        text.partition("\n# Generated")[0],
        """\
# Results that subclass-lab accepts. --update-baseline keeps your comments and reasons.
version = 1

[[known]]
subject = "S"
status = "fail"
kind = "wrong"
reason = "seen"
ids = ["copy.x[p=*,q=a]"]

[[passed]]
subject = "S"
ids = [
  "cache.*",
  "copy.x[p=*,q=b]",
  "ops.opinfo[op=t]",
]
""",
    )


VERDICTS = st.dictionaries(
    st.sampled_from(IDS),
    st.sampled_from(["pass", "skip", "fail wrong", "fail raised", "upstream crash"]),
)


@settings(deadline=None)
@given(st.lists(VERDICTS, min_size=1, max_size=3))
def test_partial_updates_add_up(tmp_path_factory, runs):
    file, latest = File(tmp_path_factory.mktemp("b") / "b.toml"), {}
    for verdicts in runs:
        text = file.accept(verdicts)
        latest |= verdicts
    assert file.changes(latest) == {}
    assert file.accept(latest) == text
    passed = {i for i in latest if latest[i] == "pass"}
    failed = {i for i in latest if " " in latest[i]}
    assert file.changes(dict.fromkeys(IDS, "skip")).keys() == passed
    assert file.changes(dict.fromkeys(IDS, "pass")).keys() == failed
    assert file.changes(dict.fromkeys(IDS, "upstream raised")).keys() == {*IDS} - failed


@settings(deadline=None)
@given(st.sets(st.sampled_from(IDS)))
def test_globs_match_their_cells_and_no_other(cells):
    catalogue = Catalogue(IDS)
    assert catalogue.cells(packed(catalogue.describe(cells))) == cells


def test_an_update_keeps_comments_reasons_and_what_did_not_run(file):
    file.accept({A: "fail wrong", B: "fail wrong", OTHER: "fail raised"})
    file.accept({A: "fail wrong"}, subject="T")
    file.edit("version = 1", "# top\nversion = 1  # format")
    file.edit("[[known]]", "# apart\n\n# about the first\n[[known]]")
    file.edit(
        'kind = "wrong"\nreason = "seen"',
        'kind = "wrong"\nreason = """mine\n[[known]]\n# text"""  # why',
    )
    file.edit('ids = ["copy.x[p=1,q=*]"]', 'ids = [\n  "copy.x[p=1,q=*]",  # both\n]')
    file.path.write_text(file.path.read_text() + "# end\n")
    text = file.accept({A: "pass", OTHER: "pass"})
    for comment in ("top", "format", "apart", "why", "both", "end"):
        assert text.count(f"# {comment}") == 1
    assert "about the first" not in text  # it went with its entry
    known = [
        (entry["subject"], entry["reason"], entry["ids"]) for entry in tomllib.loads(text)["known"]
    ]
    assert known == [("S", "mine\n[[known]]\n# text", [B]), ("T", "seen", [A])]
    assert tomllib.loads(file.accept({B: "fail crash"}))["known"][0]["reason"].startswith("mine")


def test_a_run_without_the_sweep_keeps_its_coverage(file):
    ids = [*IDS, "ops.opinfo[op=u]", "ops.opinfo[op=v]", "ops.a", "ops.b", "ops.c"]
    file.accept(dict.fromkeys([UPPER, "ops.a", "ops.b", "ops.c"], "pass"), ids)
    file.accept({OTHER: "pass"}, [OTHER, "ops.opinfo", "ops.a", "ops.b", "ops.c"])
    assert file.changes({UPPER: "skip", LOWER: "skip"}, ids) == {UPPER: "lost"}


def test_a_new_operator_is_no_lost_coverage(file):
    file.accept(dict.fromkeys(IDS, "pass"))
    new = "ops.opinfo[op=brand_new]"
    assert file.changes({new: "unsupported", LOWER: "unsupported"}, [*IDS, new]) == {LOWER: "lost"}


def test_a_wide_glob_stands_until_none_of_its_cells_fails(file):
    file.path.write_text('version = 1\n[[known]]\nsubject = "S"\nids = "copy.*"\n')
    passing = dict.fromkeys(IDS, "pass")
    assert file.changes(passing | {A: "fail wrong"}) == {}
    assert file.changes({B: "pass"}) == {}
    assert file.changes(passing) == dict.fromkeys([A, B, C, D], "fixed")
    assert 'ids = "copy.*"' in file.accept(passing | {A: "fail wrong"})
    assert "[[known]]" not in file.accept(passing)


@pytest.mark.parametrize(
    ("scope", "inside", "outside"),
    [
        ('torch = "2.6"', {"torch": "2.6.1+cu124"}, {"torch": "2.60.0"}),
        ('torch = ">=2.17"', {"torch": "2.17.0.dev20261201"}, {"torch": "2.16.0"}),
        ('device = "cuda"', {"device": "cuda:1"}, {"device": "cpu"}),
    ],
)
def test_scopes(file, scope, inside, outside):
    file.path.write_text(f'version = 1\n[[known]]\nsubject = "S"\n{scope}\nids = ["{A}"]\n')
    assert file.changes({A: "fail wrong"}, **inside) == {}
    assert file.changes({A: "fail wrong"}, **outside) == {A: "new"}
    assert scope in file.accept({A: "pass"}, **outside)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(" = ", "\xa0=\xa0").encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", " \t\n ").replace('= "', '= " ').encode(),
        lambda text: text.partition("[catalogue]")[0].upper().encode(),
    ],
)
def test_format_1_opens_however_it_was_saved(file, saved):
    file.path.write_bytes(saved(GOLDEN.read_text()))
    verdicts = {A: "fail wrong", B: "skip", C: "fail crash", D: "pass", OTHER: "upstream raised"}
    assert file.changes(verdicts) == {B: "lost", C: "worse"}
    file.accept(verdicts)
    assert file.changes(verdicts) == {}


ENTRY = 'version = 1\n\n[[known]]\nsubject = "S"\nids = ["copy.x"]\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY + "reason = oops\n", "baseline.toml, line 6: this is not valid TOML"),
        (ENTRY + 'resaon = "x"\n', "line 3: unknown key 'resaon'; did you mean 'reason'"),
        (ENTRY + 'kind = "worng"\n', "'worng' is not a kind; did you mean 'wrong'"),
        (ENTRY + "torch = 2.6\n", "torch must be a string in quotes"),
        (ENTRY + 'torch = "new"\n', "'new' is not a version range"),
        (ENTRY.replace("[[known]]", "[known]"), "with two pairs of brackets"),
        (ENTRY.replace("known", "knwon"), "did you mean 'known'"),
        (ENTRY.replace('subject = "S"', ""), "this entry has no subject"),
        (ENTRY.replace("copy.x", "{a,b}" * 40), "more than 10000 alternatives"),
        ("version = 2\nnovel = 1\n", "upgrade subclass-lab"),
        ('[project]\nname = "x"\n', "is not a baseline"),
        ("version = 1\nknown = " + "[" * 5000, "nested too deeply"),
        ("#" * (5 * 2**20 + 1), "larger than the limit of 5 MB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_baseline_is_refused_and_left_alone(file, text, message):
    file.path.write_text(text)
    with pytest.raises(LabError, match=message):
        file.accept({A: "pass"})
    assert file.path.read_text() == text


def test_a_full_disk_leaves_the_baseline_whole(file, monkeypatch):
    before = file.accept({A: "fail wrong"})

    def no_space(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(LabError, match="No space left"):
        file.accept({A: "pass"})
    assert file.path.read_text() == before
    assert list(file.path.parent.iterdir()) == [file.path]


def test_an_odd_name_round_trips(file):
    name = ' a"\\\x1b[2J\n[[known]]\udc80'
    file.accept({A: "fail wrong"}, subject=name)
    assert file.changes({A: "fail wrong"}, subject=name) == {}


@pytest.mark.parametrize(
    ("entry", "accepted"),
    [
        ("soon", {"raised", "wrong"}),
        (("raised", "soon"), {"raised"}),
        (("crash", "soon"), {"raised", "crash", "timeout"}),
    ],
)
def test_an_expected_failure_accepts_nothing_worse(entry, accepted):
    results = [report({A: f"fail {kind}"}).results[0] for kind in get_args(Kind)]
    assert {r.kind for r in results if expected.marked(r, {"copy.*": entry}).known} == accepted


def test_a_baseline_remembers_the_kind_of_an_expected_failure(file):
    def known(kind):
        run = report({A: f"fail {kind}"})
        return dataclasses.replace(run, results=(expected.marked(run.results[0], {A: "soon"}),))

    updating.update(file.path, known("raised"), Catalogue(IDS))
    for kind, change in (("raised", None), ("wrong", "worse")):
        [result] = comparing.compared(known(kind), document.load(file.path), Catalogue(IDS)).results
        assert result.change == change


def test_updates_at_the_same_time_lose_nothing(file):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: file.accept({A: "fail wrong"}, subject=f"S{n}"), range(16)))
    assert [file.changes({A: "fail wrong"}, subject=f"S{n}") for n in range(16)] == [{}] * 16
    assert os.listdir(file.path.parent) == [file.path.name]


def entry_with(globs, reason=""):
    ids = json.dumps(globs)
    return f'version = 1\n[[known]]\nsubject = "S"\nreason = """{reason}"""\nids = {ids}\n'


@pytest.mark.parametrize(
    ("globs", "message"),
    [
        (["*" + "{a,b}" * 9], "more than 250 patterns with a wildcard other than name="),
        (["copy.x[" + "{a,b}" * 13 + "=*]"], "more than 5000 patterns with a wildcard"),
        (["{a,b}" * 14], "line 2: .* more than 10000 alternatives"),
        (["{a,b}" * 13] * 13, "more than 100000 patterns"),
        (["x" * 400_000 + "{a,b}" * 13], "longer than 300 characters"),
    ],
    ids=range(5),
)
def test_globs_past_a_limit_are_refused(file, globs, message):
    file.path.write_text(entry_with(globs))
    with pytest.raises(LabError, match=message):
        document.load(file.path)


def test_what_only_looks_like_a_header_is_not_parsed_again_and_again(file, monkeypatch):
    reason = '\n[x]\n[[known]] \\""" \'\n' * 500
    file.path.write_text(entry_with([A], reason) + "# it's [\n[[known]]\nsubject = '['\nids = []\n")
    parsed, loads = [], tomllib.loads
    monkeypatch.setattr(tomllib, "loads", lambda text: parsed.append(text) or loads(text))
    assert [entry.subject for entry in document.load(file.path).entries] == ["S", "["]
    assert len(parsed) == 4


NEWER = "distributed.z"


def test_a_finding_in_a_newer_check_is_unreviewed_and_fails_only_when_strict(file):
    def judged(**options):
        run = report({A: "pass", NEWER: "fail wrong", "ops.opinfo[op=z]": "pass"}, **options)
        compared = comparing.compared(run, document.load(file.path), Catalogue([*IDS, NEWER]))
        return compared.results[1].change, compared.exit_code

    file.accept({A: "pass"})
    file.accept({A: "pass"}, [*IDS, NEWER])  # which did not run it
    assert (judged(), judged(strict=True)) == (("unreviewed", 0), ("unreviewed", 1))
    file.path.write_text(file.path.read_text().partition("# Generated")[0])
    assert judged() == ("unreviewed", 0)
    file.accept({NEWER: "pass"}, [*IDS, NEWER])
    assert judged() == ("new", 1)


def test_a_newer_operator_of_torch_is_a_regression_like_any_other(file):
    file.accept({UPPER: "pass"})
    added = "ops.opinfo[op=z]"
    assert file.changes({added: "fail wrong"}, [*IDS, added]) == {added: "new"}


def test_a_newer_check_that_skips_is_not_lost_after_an_update(file):
    everything, ids = dict.fromkeys(IDS, "pass"), [*IDS, NEWER]
    file.accept(everything)
    file.edit('"copy.*"', f'"copy.x", "{NEWER.partition(".")[0]}.*"')
    file.accept(everything | {NEWER: "skip"}, ids)
    assert file.changes(everything | {NEWER: "skip"}, ids) == {}
