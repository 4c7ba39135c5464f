import copy
import enum
import functools
import itertools
from typing import Literal

import pytest
import torch

import tabled
from broken.handlers import CopiesFromAnotherConfiguration
from lab import invoke
from subclass_lab import SubclassInfo, check_subclass
from subclass_lab.subject.building import build_subject
from subclass_lab.subject.options import inferred_options
from subclass_lab.vocabulary.pairing import combinations
from tabled import Tabled, info_of


def pairs_in(found):
    return {pair for one in found for pair in itertools.combinations(enumerate(one), 2)}


@pytest.mark.parametrize("counts", [(2,), (2, 2, 2), (3, 2, 3, 2), (2,) * 12, (5, 4, 3, 2, 1)])
def test_every_two_values_meet_in_few_combinations(counts):
    found = list(combinations(counts))
    assert found[0] == (0,) * len(counts)
    assert pairs_in(found) == pairs_in(itertools.product(*map(range, counts)))
    assert len(set(found)) == len(found) <= max(counts) ** 2 + len(counts) + 1


def test_the_pairs_of_a_refused_combination_are_met_in_others():
    def accepts(one):
        return not (one[0] and one[1])

    every = filter(accepts, itertools.product(range(2), repeat=5))
    assert pairs_in(combinations((2,) * 5, accepts)) == pairs_in(every)


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


def test_what_a_signature_tells():
    def factory(
        dense,
        signed=True,
        mode=Mode.EXACT,
        kind: "Literal['a', 'b']" = "b",
        axis=0,
        packed: bool | None = None,
        size=32,
        requires_grad=False,
    ): ...

    assert inferred_options(factory) == {
        "signed": (True, False),
        "mode": (Mode.EXACT, Mode.FAST),
        "kind": ("b", "a"),
        "axis": (0, -1),
        "packed": (None, False, True),
    }
    assert "signed" not in inferred_options(functools.partial(factory, signed=False))


def picky(dense, shifted=False, rounds_inputs=False, size=32):
    if shifted and rounds_inputs:
        raise ValueError("not both")
    return Tabled.from_dense(dense, shifted, rounds_inputs)


def test_the_notes_say_what_was_left_out_and_never_varied():
    subject = build_subject(picky, "cpu", 0)
    assert len(subject.configurations) == 3
    assert (
        "1 combination left out, as shifted=True, rounds_inputs=True raises ValueError: not both"
        in subject.notes
    )
    assert any(note.startswith("never varied: size ") for note in subject.notes)


def test_the_first_value_is_the_default_and_no_options_turn_inference_off():
    info = info_of(Tabled, options={"shifted": [True, False]})
    assert info.create_fn((4, 6)).shift is not None
    assert build_subject(info, "cpu", 0).make().shift is not None
    assert len(build_subject(info_of(Tabled, options={}), "cpu", 0).configurations) == 1


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (
            "{'shift': [True]}",
            "'shift' is no keyword of its factory: after its input, that takes shifted",
        ),
        ("{'shifted': []}", "'shifted' has no values"),
        ("{'shifted': True}", "'shifted' needs a list of values"),
        ("{'shifted': {True, False}}", "no first value"),
        ("{'shifted': range(9), 'rounds_inputs': range(8)}", "fewer values of shifted (9 values)"),
    ],
)
def test_bad_options_end_the_run(options, said, tmp_path):
    (tmp_path / "bad.py").write_text(
        f"import tabled\nINFO = tabled.info_of(tabled.Tabled, options={options})"
    )
    result = invoke("check", f"{tmp_path / 'bad.py'}:INFO", "--only", "handlers")
    assert result.exit_code == 2
    assert said in " ".join(result.output.split())


class CopyDropsTheShift(Tabled):
    def __deepcopy__(self, memo):
        return type(self)(self.codes.clone(), self.scale.clone(), None, self.rounds_inputs)


class CopyHasARarePath(Tabled):
    def __deepcopy__(self, memo):
        parts = copy.deepcopy((self.codes, self.scale, self.shift), memo)
        if self.shift is not None and not self.rounds_inputs:
            parts[2].zero_()
        return type(self)(*parts, self.rounds_inputs)


@pytest.mark.parametrize(
    ("cls", "configuration"),
    [
        (CopyDropsTheShift, "shifted=True, rounds_inputs=True"),
        (CopyHasARarePath, "shifted=True, rounds_inputs=False"),
    ],
)
def test_other_areas_run_again_in_other_configurations(cls, configuration, tmp_path):
    only = "copy.deepcopy-equal[as_param=False,reducer=torch]"
    assert check_subclass(info_of(cls, options={}), only=only).ok
    report = check_subclass(cls, only=only, repro_dir=tmp_path)
    [result] = report.results
    assert (result.status, result.configuration) == ("fail", configuration)
    assert "options: shifted=True" in str(report)
    with open(result.repro) as script, pytest.raises((AssertionError, AttributeError)):
        exec(script.read(), {"__file__": result.repro})


def test_an_option_with_no_spelling_is_taken_from_the_info(tmp_path):
    (tmp_path / "odd.py").write_text(
        "import tabled\nfrom broken.handlers import ForgetsTheShift\n"
        "INFO = tabled.info_of(ForgetsTheShift, options={'shifted': [None, object()]})"
    )
    only = "handlers.*[handler=F.linear]"
    assert (
        invoke(
            "check", f"{tmp_path / 'odd.py'}:INFO", "--only", only, "--repro-dir", tmp_path / "out"
        ).exit_code
        == 1
    )
    [script] = (tmp_path / "out").glob("*.py")
    assert "shifted=INFO.options['shifted'][1]" in script.read_text()


def test_create_fn_takes_options_too():
    def create(shape, shifted):
        return Tabled.from_dense(torch.randn(shape), shifted)

    subject = build_subject(SubclassInfo("t", create, options={"shifted": [False, True]}), "cpu", 0)
    assert [one.make().shift is None for one in subject.configurations] == [True, False]


def test_the_kinds_of_a_live_model_meet_each_other():
    cls, only = CopiesFromAnotherConfiguration, "handlers.*[handler=aten.copy_.default]"
    weights = {str(flag): cls.from_dense(torch.randn(8, 16) + 2, flag) for flag in (False, True)}
    assert check_subclass(weights["False"], only=only).ok
    assert "like='True'" in check_subclass(weights, only=only).failures[0].message
    assert tabled.dense(weights["True"]).mean() > 1
