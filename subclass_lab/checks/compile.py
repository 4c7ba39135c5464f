"""The flatten protocol, ``torch.compile`` and ``torch.export``."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts, script_form_of
from subclass_lab._torch import compiler, dispatch, shell
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import Refused, Skip, expect, expect_none, refusal
from subclass_lab.cell.thrown import Thrown
from subclass_lab.oracle.state import expect_derived, expect_metadata_kept
from subclass_lab.oracle.tolerance import SEVERAL_STEPS
from subclass_lab.oracle.twins import expect_agreement
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject.forms import FORM, Form
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.labels import with_an_entry_for_each_row
from subclass_lab.subject.transports import flattened_and_rebuilt
from subclass_lab.subject.workloads import workload
from subclass_lab.vocabulary.causes import Aspect, Fault
from subclass_lab.vocabulary.checks import Param, check

Function = Callable[[Any, Tensor], Any]

# "eager" is dynamo alone, which is as far as some torches take a __torch_function__ class.
BACKEND = Param.of("backend", "eager", "aot_eager", "inductor")
PATIENCE = 60
_NO_GRAPH = "torch.compile fell back to eager, and compiled no graph"


def _traceable(subject: Subject, x: Any = None) -> Any:
    x = subject.make() if x is None else x
    if not dispatch.is_traceable_wrapper_subclass(x):
        raise Skip("it has no __tensor_flatten__")
    return x


@InScripts.SETTLED
def require_compilable(subject: Subject) -> None:
    # Torch would run the function in eager mode, and compile bits of the class's handler instead.
    is_traceable = dispatch.is_traceable_wrapper_subclass(subject.make())
    if shell.has_dispatch(subject.cls) and not is_traceable:
        raise Refused.because("torch cannot compile a wrapper that has no __tensor_flatten__")


_FORMS = {"usual": Subject.make, **FORM.only("transposed", "sliced", "resized", "float64").values}


@check(params=(Param("form", _FORMS),), only_prepares=True)
def flatten_round_trip(subject: Subject, form: Form) -> None:
    """``__tensor_unflatten__`` rebuilds what ``__tensor_flatten__`` took apart.

    Why: the compiler, FSDP and ``Module.to`` pass every instance through the pair.
    Fix: put each inner tensor in the list and every other attribute in the context, and use both.
    """
    expect_derived(
        subject,
        _traceable(subject, form(subject)),
        flattened_and_rebuilt,
        "the rebuilt tensor",
        Fault.FLATTENING,
    )


@check()
def flatten_lists_every_tensor(subject: Subject) -> None:
    """The value depends only on the inner tensors that ``__tensor_flatten__`` lists.

    Why: a tensor in the context is baked into the graph, and then used for every later input.
    Fix: list scales, indices and masks among the inner tensors too.
    """
    x, y = _traceable(subject), subject.make_other()
    _, context = x.__tensor_flatten__()
    names, other_context = y.__tensor_flatten__()
    changes = snapshot.diff(snapshot.take(context), snapshot.take(other_context))
    if any(change.aspect != Aspect.ELEMENTS for change in changes):
        raise Skip("its context differs between instances, so the compiler tells them apart")
    parts = {name: getattr(y, name) for name in names}
    mixed = type(y).__tensor_unflatten__(parts, context, y.shape, y.stride())
    expect_close(
        subject.read(mixed), subject.read(y), "y's inner tensors with x's context", Fault.FLATTENING
    )


class _Compiler:
    """Compiles with one backend, and counts the graphs."""

    def __init__(self, backend: str) -> None:
        self.name, self._backend = backend, compiler.backend_named(backend)
        self.graphs = 0

    def _count(self, graph: Any, inputs: Any) -> Any:
        self.graphs += 1
        return self._backend(graph, inputs)

    def __call__(self, function: Function, **options: Any) -> Function:
        return torch.compile(function, backend=self._count, **options)


@script_form_of(_Compiler.__call__)
def _compiled(self: Any, function: Any, **options: Any) -> Any:
    self.graphs += 1
    return torch.compile(function, backend=self.name, **options)


@contextlib.contextmanager
def _compiling(subject: Subject, backend: str = "aot_eager") -> Iterator[_Compiler]:
    require_compilable(subject)
    if backend == "inductor" and not subject.thorough:
        raise Skip("inductor runs only with --thorough")
    if backend == "eager" and shell.has_dispatch(subject.cls):
        raise Skip("for a wrapper, aot_eager covers it")
    with compiler.fresh_compiler():
        compile_ = _Compiler(backend)
        yield compile_
    if not compile_.graphs:
        raise Refused.because(_NO_GRAPH)


_FUNCTIONS: tuple[Function, ...] = (
    lambda x, p: (x * 2, (x + p).sin().sum(0), F.linear(p, x)),
    lambda x, p: (x * 2, x + x),
    lambda x, p: (F.linear(p, x),),
    lambda x, p: (x + x,),
)


def _supported(subject: Subject, functions: tuple[Function, ...] = _FUNCTIONS) -> Function:
    """The first of these that works in eager mode."""
    if subject.misreports and (use := subject.info.use):  # no operator knows what its bytes mean
        return lambda x, p: (use(x),)
    refusals = []
    for function in functions:
        try:
            function(subject.make(), subject.plain())
        except Exception as error:
            refusals.append(refusal(error))
        else:
            return function
    raise refusals[0]


def _expect_as_eager(
    subject: Subject, function: Function, compiled: Function, make: Callable[[], Any], what: str
) -> None:
    eager_input, compiled_input = make(), make()
    p = subject.plain(tuple(subject.read(eager_input).shape))
    seed_torch(0)
    expected = function(eager_input, p)
    seed_torch(0)
    got = compiled(compiled_input, p)
    named = [(f"result {i}", *pair) for i, pair in enumerate(zip(got, expected, strict=True))]
    for name, ours, eager in [*named, ("input", compiled_input, eager_input)]:
        against = f"{name} of {what}, against eager"
        expect_agreement(subject, ours, subject.read(eager), against, None, SEVERAL_STEPS)
        types = f"a {type(ours).__name__}; eager gives a {type(eager).__name__}"
        expect(type(ours) is type(eager), f"{name} of {what} is {types}")
        fault = Fault.FLATTENING if shell.has_dispatch(subject.cls) else Fault.OPERATION_DROPS
        expect_metadata_kept(subject, subject.snapshot(eager), ours, what, fault)


@check(params=(BACKEND, Param.of("fullgraph", False, True)), level="optional", patience=PATIENCE)
def forward(subject: Subject, backend: str, fullgraph: bool) -> None:
    """A compiled function gives eager's values, types and metadata, on new inputs too.

    Why: whatever a handler reads from outside its inner tensors is frozen into the graph.
    Fix: keep the handler free of state that changes between calls.
    Wrappers: compute from the flattened inner tensors alone, and rebuild from the whole context.
    """
    function = _supported(subject)
    with _compiling(subject, backend) as compile_:
        compiled = compile_(function, fullgraph=fullgraph)
        for variant in (0, 1):
            make = functools.partial(subject.make, variant=variant)
            _expect_as_eager(subject, function, compiled, make, f"compiled call {variant + 1}")


@check(level="advisory", patience=PATIENCE)
def traces(subject: Subject) -> None:
    """A class with ``__tensor_flatten__`` compiles what it can run, without raising.

    Why: the protocol is a promise that ``torch.compile`` works.
    Fix: while tracing, inner tensors and plain operands are fake. Accept their types, and read
    neither their values nor their data pointers.
    """
    x, function = _traceable(subject), _supported(subject)
    with _compiling(subject) as compile_:
        try:
            compile_(function, fullgraph=True)(x, subject.plain())
        except Exception as error:
            expect_none(Thrown.of(error), "it runs in eager mode, but compiling raises")


@check(params=(BACKEND,), level="optional", patience=PATIENCE)
def backward(subject: Subject, backend: str) -> None:
    """A compiled function gives eager's gradients.

    Why: the backward graph is traced ahead of time, from a guess at the gradient's type.
    Fix: make the handler pure: the same operators, whether or not it is being traced.
    Wrappers: rebuild gradients with ``__tensor_unflatten__`` like inputs.
    """
    work = workload(subject)
    expected = work.gradients()
    with _compiling(subject, backend) as compile_:
        got = work.gradients(compile_(lambda x, w: work.forward(x, w).sum()))
    what = f"the compiled gradients of {work.name}"
    expect_agreement(subject, got, expected, what, None, SEVERAL_STEPS)


_MUTATIONS: tuple[Function, ...] = (
    lambda x, p: (x.mul_(2).add_(p) + 1,),
    lambda x, p: (x.mul_(2) + 1,),
    lambda x, p: (x.add_(x) + x,),
)


@check(params=(BACKEND,), level="optional", patience=PATIENCE)
def mutation(subject: Subject, backend: str) -> None:
    """A write inside a compiled function reaches the input, as it does in eager mode.

    Why: the compiler replays writes on the inner tensors that it was shown, and on no others.
    Fix: write into the tensor in place, also while it is being traced.
    Wrappers: do not rebind the flattened inner tensors.
    """
    function = _supported(subject, _MUTATIONS)
    with _compiling(subject, backend) as compile_:
        _expect_as_eager(subject, function, compile_(function), subject.make, "a compiled write")


@check(level="optional", patience=PATIENCE)
def dynamic_shapes(subject: Subject) -> None:
    """A function compiled with ``dynamic=True`` is right for another shape too.

    Why: a size kept as a Python number stays what it was in the first call.
    Fix: read sizes from the tensor each time; do not keep them as Python numbers.
    Wrappers: use ``outer_size`` and ``outer_stride`` in ``__tensor_unflatten__``.
    """
    function, resized = _supported(subject), functools.partial(FORM.values["resized"], subject)
    resized()  # skips the cell before anything is compiled
    with _compiling(subject) as compile_:
        compiled = compile_(function, dynamic=True)
        _expect_as_eager(subject, function, compiled, subject.make, "the first shape")
        _expect_as_eager(subject, function, compiled, resized, "the second shape")


def _graphs_first_and_last(
    subject: Subject, function: Function, calls: list[Any], traced: bool = False, **options: Any
) -> tuple[int, int]:
    """How many there are after the first call and after all. ``traced`` follows the handler too."""
    require_compilable(subject)
    graphs = []

    def count(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return compiler.backend_named("aot_eager")(graph, inputs) if traced else graph.forward

    with compiler.fresh_compiler():
        compiled = torch.compile(function, backend=count, **options)
        compiled(*calls[0])
        first = len(graphs)
        for call in calls[1:]:
            compiled(*call)
    if not graphs:
        raise Refused.because(_NO_GRAPH)
    return first, len(graphs)


@check(level="optional", patience=PATIENCE)
def no_needless_recompile(subject: Subject) -> None:
    """Equal instances share one compiled graph.

    Why: after a few recompiles torch gives up, and the model silently runs in eager mode.
    Fix: let the handler read only attributes that are equal in equal instances: no ids, counters or
    plain objects without ``__eq__``.
    Wrappers: the same goes for the flatten context.
    """
    function = _supported(subject)
    inputs = [subject.make() for _ in range(3)]  # all alive, so that no id is reused
    first, last = _graphs_first_and_last(subject, function, [(x, subject.plain()) for x in inputs])
    expect(first == last, f"three equal inputs compiled {last} graphs")


@check(level="optional", patience=PATIENCE)
def one_graph_for_many_sizes(subject: Subject) -> None:
    """With ``dynamic=True``, instances with more rows are served by the first graph.

    Why: each new batch size otherwise compiles again, until torch gives up and runs in eager mode.
    Fix: keep no size as a Python number, in an attribute or in the handler.
    Wrappers: leave sizes out of the flatten context, and use ``outer_size`` and ``outer_stride``.
    """
    if with_an_entry_for_each_row(subject):
        raise Skip("it has metadata for each row, which ties a graph to their number")
    function = _supported(subject, _FUNCTIONS[2:])
    rows, *rest = subject.recipe.shape or (1,)
    # Torch gives equal sizes one symbol, so the rows differ from every other size.
    counts = [rows * n for n in range(2, 9) if rows * n not in rest][:3]
    inputs = [subject.make_shaped((count, *rest)) for count in counts]
    calls = [(x, subject.plain((3, *x.shape[1:]))) for x in inputs]
    is_wrapper = shell.has_dispatch(subject.cls)
    first, last = _graphs_first_and_last(subject, function, calls, is_wrapper, dynamic=True)
    expect(first == last, f"instances of {counts} rows compiled {last} graphs")


class _Model(torch.nn.Module):
    def __init__(self, weight: Tensor, function: Function) -> None:
        super().__init__()
        self.weight, self.function = weight, function

    def forward(self, p: Tensor) -> Any:
        return self.function(self.weight, p)


@check(level="optional", patience=PATIENCE)
def export(subject: Subject) -> None:
    """An exported module that has an instance as its weight gives eager's results.

    Why: deployment runs the exported graph, not your Python.
    Fix: keep Python side effects out of the handler, and compute the same while it is being traced.
    """
    functions = lambda x, p: F.linear(p, x), lambda x, p: x * p, lambda x, p: x + x
    function = _supported(subject, functions)
    require_compilable(subject)
    model, p = _Model(subject.make(as_param=True), function), subject.plain(variant=1)
    with compiler.fresh_compiler():
        exported = torch.export.export(model, (subject.plain(),)).module()
    expect_agreement(subject, exported(p), subject.read(model(p)), "the export, against eager")
