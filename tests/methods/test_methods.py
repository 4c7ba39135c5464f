"""Which of a class's own methods are called, and what is said of them."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from broken.methods import Bounded, KeepsItsBoundAfterAWrite, Points
from lab import judged, statuses
from sound import Labelled, Measured
from subclass_lab import SubclassInfo, check_subclass
from subclass_lab.oracle.calls import on_twins
from subclass_lab.results import LabError
from subclass_lab.subject.building import build_subject
from subclass_lab.subject.invariants import inconsistency_of
from subclass_lab.subject.own_methods import why_never_called
from subclass_lab.vocabulary.outcomes import RUNS_THE_TWINS


def cell(name):
    return f"methods.behaves-alike[method={name}]"


def result_for(subject, name):
    [result] = judged(subject, cell(name))
    return result


def error_for(info):
    report = check_subclass(info, only="methods")
    assert report.exit_code == 2
    return str(report)


def test_a_sound_class_has_a_passing_cell_for_each_method():
    results = {r.id: r.status for r in judged(Points, "methods.behaves-alike")}
    names = ["astype", "centred", "lengths", "moved", "plain"]
    assert [id for id, status in results.items() if status != "skip"] == [*map(cell, names)]
    assert "fail" not in results.values()


class Inherits(Points):
    table = {torch.flip: "on_flip"}

    @classmethod
    def on_flip(cls, *args): ...

    @classmethod
    def call(cls, func, types, args, kwargs):
        return cls.table.get(None) or super().call(func, types, args, kwargs)


def test_inherited_methods_count_and_handlers_do_not():
    names = {result.id for result in judged(Inherits, "methods.behaves-alike")}
    assert (cell("lengths") in names, cell("on_flip") in names) == (True, False)


def leave_a_note(*words):
    with open(os.environ["NOTES"], "a") as file:
        print(*words, file=file)


class HasEffects(Labelled):
    def save(self, path="weights.pt"):
        leave_a_note("save")

    def export(self, target: Path):
        leave_a_note("export")

    def upload(self):
        leave_a_note("upload")

    def describe(self):
        leave_a_note("describe", os.getpid(), os.getcwd(), os.listdir())
        Path("litter.txt").touch()
        self.labels = None


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES", str(tmp_path / "notes"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "notes"


@pytest.mark.parametrize(
    ("parameter", "is_a_place"),
    [(name, True) for name in ("outdir", "savePath", "hostname", "f", "base_url", "directory")]
    + [(name, False) for name in ("direction", "is_undirected", "factor", "during", "ratio")],
)
def test_places_are_known_by_their_names(parameter, is_a_place):
    subject = build_subject(Points, "cpu", 0)
    assert bool(why_never_called(subject, "m", eval(f"lambda {parameter}: 0"))) is is_a_place


def test_one_that_takes_a_path_or_is_ignored_is_never_called(notes):
    info = SubclassInfo("effects", from_dense=HasEffects, ignore=["upload", "describe"])
    results = {r.id: r for r in judged(info, "methods", "handlers")}
    assert not notes.exists()
    assert "`path` may be a path" in results[cell("save")].message
    assert "`target` may be a path" in results[cell("export")].message
    assert "`ignore`" in results[cell("upload")].message


def test_a_method_is_called_on_a_copy_in_a_worker_with_an_empty_folder(notes):
    class Local(HasEffects):
        pass

    live = Local(torch.randn(4, 6))
    check_subclass(live, only=cell("describe"))
    _, process, folder, files = notes.read_text().splitlines()[0].split(maxsplit=3)
    assert int(process) != os.getpid()
    assert (folder != str(notes.parent), files) == (True, "[]")
    assert os.listdir(notes.parent) == ["notes"]
    assert live.labels == {"organ": "liver"}


class NeedsAGraph(Points):
    def walk(self, graph: dict):
        return self.plain().flip(0)[graph["start"]]


def test_arguments_that_it_cannot_supply_are_asked_for():
    result = result_for(NeedsAGraph, "walk")
    assert (result.status, "a `use` could" in result.message) == ("skip", True)


def test_named_uses_are_held_to_the_same():
    uses = {"walk": lambda x: x.walk({"start": 0}), "spend": lambda x: x.plain().mul_(2)}
    info = SubclassInfo("graph", from_dense=NeedsAGraph, use=uses)
    assert result_for(info, "use.walk").status == "pass"
    assert "must leave its operands alone" in result_for(info, "use.spend").message


@pytest.mark.parametrize("use", [{"two words": len}, {"walk": 1}])
def test_a_bad_dict_of_uses_is_refused(use):
    with pytest.raises(TypeError, match="use must be callable, or a dict"):
        SubclassInfo("graph", from_dense=NeedsAGraph, use=use)


class OnlyForBatches(Labelled):
    def first_column(self):
        return self.as_subclass(torch.Tensor)[:, 0].clone()

    def mask(self):
        return (self > 0).to(self.dtype)

    def snapshot(self):
        return self.detach().clone()

    def augmented(self):
        return self.flip(-1) if random.random() < 0.5 else self.clone()

    def undo(self):
        return [].pop()

    def joined(self, weights=None):
        indices = torch.tensor([[0, 1], [1, 0]])
        weights = torch.ones(2) if weights is None else weights
        return torch.sparse_coo_tensor(indices, weights, (2, 2))


def test_sound_methods_of_many_kinds_raise_no_alarm():
    results = {r.id: r.status for r in judged(OnlyForBatches, "methods.behaves-alike")}
    names = ["augmented", "first_column", "joined", "mask", "snapshot"]
    assert [id for id, status in results.items() if status != "skip"] == [*map(cell, names)]
    assert set(results.values()) == {"pass", "skip"}


@pytest.mark.slow
def test_validate_is_the_invariant_and_every_cell_is_held_to_it():
    assert statuses(Bounded, "ops.opinfo[op=add]") == {"pass"}
    report = check_subclass(KeepsItsBoundAfterAWrite, only="ops.opinfo[op=add]")
    assert "over its bound" in report.failures[0].message
    assert "its validate is taken for an invariant" in str(report)


def test_large_integers_are_held_to_it_and_never_reach_the_factory():
    def make(dense):
        given.extend(dense.flatten().tolist())
        return KeepsItsBoundAfterAWrite(dense)

    given = []
    subject = build_subject(SubclassInfo("ids", from_dense=make, dtypes=[torch.int64]), "cpu", 0)
    assert inconsistency_of(subject, subject.make().add_(100))
    assert not inconsistency_of(subject, subject.make().sub_(100))
    assert 0 <= min(given) < max(given) <= 8


def test_an_invariant_that_a_new_instance_breaks_is_an_error():
    info = SubclassInfo("never", from_dense=Measured, invariant=lambda x: x.unit == "m")
    assert "invariant of never fails on a new instance" in error_for(info)


@pytest.mark.parametrize("no", [torch.tensor(False), np.False_, torch.tensor([True, False])])
def test_an_invariant_may_say_no_with_a_tensor_or_an_array(no):
    info = SubclassInfo("never", from_dense=Measured, invariant=lambda x: no)
    with pytest.raises(LabError, match="fails on a new instance"):
        build_subject(info, "cpu", 0)


def test_a_mask_that_its_invariant_returns_is_no_verdict():
    info = SubclassInfo("mask", from_dense=Labelled, dtypes=[torch.bool], invariant=lambda x: x)
    assert build_subject(info, "cpu", 0).invariant


def test_an_invariant_runs_in_an_empty_folder():
    seen = []
    info = SubclassInfo("x", from_dense=Measured, invariant=lambda x: seen.append(os.listdir()))
    build_subject(info, "cpu", 0)
    assert seen == [[]]


class Flips(Labelled):
    def flip(self, *dims):
        os._exit(1)

    def shaken(self):
        return self + random.random()


class Squares(Labelled):
    def table(self):
        return [torch.ones(2**26) for _ in range(64)]


@pytest.mark.slow
def test_a_method_that_outgrows_memory_is_no_finding():
    [result] = check_subclass(Squares, only=cell("table")).results
    assert (result.status, "GiB" in result.message) == ("skip", True)


FLIPS = SubclassInfo("flips", from_dense=Flips, ignore=["flip"])


def test_an_ignored_override_is_not_driven():
    [result] = judged(FLIPS, "handlers.agrees-with-plain[handler=Tensor.flip]")
    assert (result.status, "`ignore`" in result.message) == ("skip", True)


def test_a_passing_cell_names_the_rules_that_it_left_out():
    result = result_for(FLIPS, "shaken")
    assert result.status == "pass"
    assert any("generator" in line.reason for line in result.untested)


def test_a_crash_among_plain_tensors_is_told_by_the_right_frame():
    assert on_twins.__name__ == RUNS_THE_TWINS


class Composes(Labelled):
    """Its `+` and `*` are those of a group."""

    def __add__(self, other):
        return torch.maximum(self, torch.as_tensor(other))

    def __mul__(self, other):
        return torch.add(self, other)


ARITHMETIC = "ops.operators,methods,handlers.*[handler=Tensor.__add__]"


@pytest.mark.slow
def test_a_redefinition_is_one_finding_that_suggests_the_declaration():
    report = check_subclass(Composes, only=ARITHMETIC)
    assert len(report.failures) > 2
    assert str(report).count("redefines=") == str(report).count("\nfail ") == 1


@pytest.mark.slow
def test_a_declared_one_is_held_to_what_its_methods_are():
    info = SubclassInfo("group", from_dense=Composes, redefines=["+", "mul"])
    report = check_subclass(info, only=ARITHMETIC)
    assert report.ok
    assert {r.id: r.status for r in report.results}[cell("__mul__")] == "pass"


class ComposesInPlace(Composes):
    def __mul__(self, other):
        return self.add_(other).clone()

    def __sub__(self, other):
        return torch.sub(other, self) if torch.is_tensor(other) else super().__sub__(other)


@pytest.mark.slow
def test_the_declaration_hides_no_fault_in_it_or_beside_it():
    info = SubclassInfo("group", from_dense=ComposesInPlace, redefines=["add", "mul"])
    assert "must leave its operands alone" in result_for(info, "__mul__").message
    assert "fail" in statuses(info, "handlers.*[handler=Tensor.__sub__]")


def test_an_operator_that_torch_lacks_cannot_be_declared():
    info = SubclassInfo("group", from_dense=Composes, redefines=["plus"])
    assert "redefines 'plus'" in error_for(info)


class Collated(Labelled):
    is_a_batch = False

    @classmethod
    def collate(cls, samples):
        batch = torch.stack(samples)
        batch.is_a_batch = True
        return batch

    def __getitem__(self, key):
        result = super().__getitem__(key)
        if self.is_a_batch and isinstance(key, slice):
            result.first = result.tolist()[0]
        return result


@pytest.mark.slow
def test_states_that_its_own_functions_make_join_the_pool(tmp_path):
    only = "handlers.*[handler=Tensor.__getitem__]"
    [result] = check_subclass(Collated, only=only, repro_dir=tmp_path).results
    assert ("IndexError" in result.message, "collate(" in result.message) == (True, True)
    assert "collate(" in Path(result.repro).read_text()
