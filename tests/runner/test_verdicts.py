"""Green excuses nothing: exceptions, overrides, evidence and hidden settings."""

import contextlib
import functools

import pytest
import torch

from broken.rewriting import Rewriting
from formats import Coded, Dithered
from lab import cells, hosting, judged, statuses
from sound import Grouped, Labelled, Measured
from subclass_lab import SubclassInfo, authoring
from subclass_lab.runner.cell_jobs import CellJob
from subclass_lab.runner.local_executor import LocalExecutor
from subclass_lab.runner.plan import targets_in
from subclass_lab.runner.scheduler import Scheduler
from subclass_lab.vocabulary.cells import Settings


def failing_in_div(how):
    return type("Divides", (Rewriting,), {"rewrites": {"div": how}})


def refuses(*args, **kwargs):
    raise ValueError("no division")


def asserts(*args, **kwargs):
    assert not args


@pytest.mark.parametrize(
    "how",
    [
        refuses,
        asserts,
        lambda func, *args, **kwargs: {}[func],
        lambda func, *args, **kwargs: {}[func.overloadpacket.__name__],
    ],
)
def test_a_refusal_is_recorded_with_its_operator_in_a_cell_that_passes(how):
    [result] = judged(failing_in_div(how), "ops.operators[dtype=float32]")
    assert (result.status, result.refused) == ("pass", ("aten.div.Tensor",))


@pytest.mark.parametrize(
    "how",
    [
        lambda func, x, y: x.divide_by(y),
        lambda func, x, y: (x, y)[2],
        lambda func, x, y: {}["scale"],
        lambda func, x, y: x * (1 // 0),
    ],
)
def test_an_accident_fails_at_its_line_though_other_lines_pass(how):
    [result] = judged(failing_in_div(how), "ops.operators[dtype=float32]")
    assert (result.status, result.kind) == ("fail", "raised")
    assert "lambda func, x, y" in result.location


def test_a_type_error_is_an_accident_too():
    cls = failing_in_div(lambda func, *args, **kwargs: len(func))
    assert statuses(cls, "ops.keyword-arguments[dtype=float32]") == {"fail"}


def test_an_accident_on_the_way_to_a_write_is_not_passed_over():
    cls = type("Writes", (Rewriting,), {"rewrites": {"mul_": lambda func, x, n: n.shape}})
    assert statuses(cls, "copy.clone-independent") == {"fail"}


def test_an_exception_in_a_built_in_check_is_an_error(monkeypatch):
    monkeypatch.delattr("subclass_lab.checks.copy.expect_derived")
    [cell] = cells("copy.clone-equal[as_param=False,reducer=torch]")
    [target] = targets_in(Measured)
    [result] = Scheduler(Settings(), isolate=False).run_one(target, CellJob(cell))
    assert (result.status, "NameError" in result.message) == ("error", True)


def test_a_warning_about_an_exception_is_not_called_silent():
    class Served(Measured):
        def sum(self):
            if torch.is_inference_mode_enabled():
                raise RuntimeError("not in this mode")
            return super().sum()

    results = judged(Served, "autograd.runs-in-every-mode[kind=compute,*inference]")
    assert {(r.status, r.kind) for r in results} == {("warn", "raised")}


class PicklesOnes(Grouped):
    def __reduce_ex__(self, protocol):
        return PicklesOnes, (torch.ones(self.shape), self.requires_grad)


class CopyForgetsItsGroup(Grouped):
    def __deepcopy__(self, memo):
        twin = type(self)(self.data.clone(), self.requires_grad)
        twin.group = None
        return twin


class SharingNegates(Measured):
    def share_memory_(self):
        self.wrapped.neg_()
        return super().share_memory_()


class SetterKeepsOldValues(Measured):
    @Measured.data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)


@pytest.mark.parametrize(
    ("cls", "cell"),
    [
        (PicklesOnes, "serialization.pickle-round-trip"),
        (CopyForgetsItsGroup, "copy.deepcopy-equal"),
        (SharingNegates, "serialization.share-memory"),
        (SetterKeepsOldValues, "module.data-assignment[pair=instance,via=data]"),
    ],
)
def test_an_override_answers_for_a_cell_that_the_control_fails_too(cls, cell):
    assert statuses(cls, cell) == {"fail"}


def test_an_override_that_hands_over_to_torch_does_not():
    class Delegates(Measured):
        def __deepcopy__(self, memo):
            return super().__deepcopy__(memo)

    assert statuses(Delegates, "copy.deepcopy-self-reference") == {"upstream"}


def test_a_trap_is_avoidable_and_a_fault_that_no_class_escapes_is_not():
    [trap] = judged(Measured, "copy.deepcopy-self-reference[reducer=torch]")
    [fault] = judged(Measured, "module.conversion-keeps-hooks[future=swap]")
    assert (trap.status, trap.avoidable) == ("upstream", True)
    assert (fault.status, fault.avoidable) == ("upstream", False)


def test_a_graph_break_is_the_controls_fault_too():
    class Pauses(Labelled):
        @classmethod
        def call(cls, func, types, args, kwargs):
            result = super().call(func, types, args, kwargs)
            torch._dynamo.graph_break()
            return result

    assert "fail" not in statuses(Pauses, "compile.backward")


def test_a_compiled_cell_passes_only_if_the_users_own_call_does():
    torch.compiler.reset()
    try:
        torch.compile(lambda x: x * 2, backend="aot_eager", fullgraph=True)(Labelled(torch.ones(3)))
        works = True
    except (TypeError, torch._dynamo.exc.Unsupported):
        works = False
    assert (statuses(Labelled, "compile.forward[backend=aot_eager,*]") == {"pass"}) == works


@pytest.mark.parametrize(
    ("switch", "cell"),
    [
        ("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "serialization.save-round-trip"),
        ("TORCHDYNAMO_DISABLE", "compile.mutation[backend=aot_eager]"),
    ],
)
def test_an_environment_switch_blinds_no_cell(switch, cell, monkeypatch):
    monkeypatch.setenv(switch, "1")
    assert statuses(Measured, cell) == {"pass"}


def test_a_write_may_not_vanish_in_a_format_without_views():
    class Decodes(Coded):
        @classmethod
        def view_of(cls, func, x, *args, **kwargs):
            return func(x.dequantize(), *args, **kwargs)

    cell = "aliasing.view-writes-through[view=select,written=view]"
    infos = [SubclassInfo("x", from_dense=cls, views=False) for cls in (Decodes, Coded)]
    assert [statuses(info, cell) for info in infos] == [{"fail"}, {"unsupported"}]


class Squares(Measured):
    def __mul__(self, other):
        self.unit += "2"
        return super().__mul__(other)


class SquaresAndForgets(Squares):
    def __getstate__(self):
        return {**vars(self), "unit": "?"}


class Overwrites(Labelled):
    def __init__(self, dense):
        self.rate = 8000

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.broadcast_tensors:
            result[1].rate = args[0].rate
        return result


def test_what_an_operator_edits_is_a_finding_and_hides_no_other():
    assert statuses(Squares, "metadata.operands-are-untouched[family=pointwise]") == {"fail"}
    assert statuses(SquaresAndForgets, "serialization.pickle-round-trip") == {"fail"}
    assert statuses(Overwrites, "metadata.operands-are-untouched[family=join]") == {"fail"}


def test_a_log_of_reads_and_a_cached_property_are_no_state():
    class Ruler:
        @functools.cached_property
        def length(self):
            return 30

        def __deepcopy__(self, memo):
            return Ruler()

    class Counts(Measured):
        def __init__(self, inner):
            super().__init__(inner)
            self.calls, self.ruler = 0, Ruler()
            assert self.ruler.length

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            for x in (x for x in args if isinstance(x, cls)):
                x.calls += 1
            return super().__torch_dispatch__(func, types, args, kwargs)

    assert statuses(Counts, "copy.deepcopy-equal", "metadata.operands-are-untouched") == {"pass"}


def test_values_that_would_show_no_loss_give_no_pass():
    zeros = SubclassInfo("zeros", lambda shape: Measured(torch.zeros(shape)))
    ones = SubclassInfo("ones", lambda shape: Measured(torch.ones(shape)))
    assert statuses(zeros, "serialization.pickle-round-trip", "copy.source-untouched") == {"skip"}
    assert statuses(ones, "module.load-state-dict") == {"skip"}
    assert statuses(ones, "serialization.pickle-round-trip") == {"pass"}


def test_use_counts_only_where_it_works_on_the_original():
    info = SubclassInfo("x", from_dense=Measured, use=torch.mean)
    assert statuses(info, "copy.unusual-input[form=int64,*") == {"pass"}


def test_a_proxy_is_read_through_its_handler():
    class Forwards(torch.Tensor):
        def __new__(cls, dense):
            proxy = dense.clone().as_subclass(cls)
            proxy.target = dense
            return proxy

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            bare = [x.target if isinstance(x, cls) else x for x in args]
            result = func(*bare, **(kwargs or {}))
            return cls(result) if type(result) is torch.Tensor else result

    assert statuses(Forwards, "aliasing.in-place-view[operation=t_]") == {"pass"}


@pytest.mark.slow
@pytest.mark.parametrize("cls", [Measured, Labelled, Dithered])
def test_every_cell_ends_alone_as_it_does_after_the_others(cls):
    chosen = cells(
        skip=[
            "ops.opinfo",
            "compile",
            "distributed",
            "another-process",
            "dataloader-worker",
            "libraries",
        ]
    )
    chosen = [c for c in chosen if c.reducer != "lab" and not c.can_crash_torch]
    shared = hosting(cls)
    for cell in reversed(chosen):
        alone = LocalExecutor(cls, Settings())
        alone.open()
        outcomes = shared.run(cell), alone.host.run(cell)
        assert outcomes[0][:2] == outcomes[1][:2], cell.id


def test_a_broad_except_in_a_check_swallows_no_verdict():
    @authoring.check(area="own")
    def guarded(subject):
        """It holds."""
        with contextlib.suppress(Exception):
            authoring.expect(False, "it does not")

    assert statuses(Measured, "guarded", checks=[guarded]) == {"fail"}
