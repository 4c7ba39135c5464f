"""Torch's size and stride capsules, dispatch flags, and a class's own caches."""

import contextlib
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch, shell
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import Inconclusive, Skip, Violation, expect, may_refuse, refusable
from subclass_lab.oracle.state import expect_preserved
from subclass_lab.oracle.tolerance import SEVERAL_STEPS
from subclass_lab.oracle.twins import difference, expect_agreement
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject import writes
from subclass_lab.subject.forms import fresh_then_copied
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import is_too_large_to_list
from subclass_lab.subject.transports import AS_PARAM, REDUCER, TRANSPORT, Reducer, Transport
from subclass_lab.subject.writes import WRITE, WRITES, overwrite
from subclass_lab.vocabulary.causes import VALUE_LOST, Fault
from subclass_lab.vocabulary.checks import Param, check

Primer = Callable[[Tensor], object]


def _ask_from_python(tensor: Tensor) -> None:
    tensor.size()
    tensor.stride()


def _ask_from_cpp(tensor: Tensor) -> None:
    # Both call sizes() in C++; either may then fail for want of an operator or of real memory.
    for call in (shell.to_dlpack, lambda t: torch.kron(t, torch.ones(1))):
        with may_refuse(), torch.no_grad():
            call(tensor)


PRIMED_FROM = Param("primed_from", {"python": _ask_from_python, "cpp": _ask_from_cpp})


@InScripts.FINDS_PARTS
def _flags(subject: Subject, instance: Tensor) -> dict[str, tuple[Tensor, shell.Flags]]:
    """By path, the tensors in an instance that have dispatch flags."""
    return {
        path: (part, flags)
        for path, part in snapshot.walk(instance, subject.info.ignore)
        if isinstance(part, Tensor)
        and shell.kind_of(part) is not shell.ShellKind.COMPOUND
        and (flags := shell.shell_of(part).flags)
    }


@InScripts.LEFT_OUT
def _is_answered_above_cpp(tensor: Tensor) -> bool:
    with dispatch.Recorder() as recorder:
        _ask_from_python(tensor)
    return not recorder.operators


def _prime(subject: Subject, instance: Tensor, primed_from: Primer) -> None:
    """Make torch cache its capsules, and see that they are there."""
    with_policy = {
        path: tensor
        for path, (tensor, flags) in _flags(subject, instance).items()
        if shell.POLICY in flags and shell.answers_geometry_itself(tensor)
    }
    if not with_policy:
        raise Skip("it does not compute its sizes or strides in Python, so torch caches none")
    wanted = set(shell.CAPSULES[2:] if primed_from is _ask_from_cpp else shell.CAPSULES[:2])
    for path, tensor in with_policy.items():
        primed_from(tensor)
        if not vars(tensor).keys() & wanted:
            if primed_from is _ask_from_cpp and shell.kind_of(tensor) is shell.ShellKind.INTERNAL:
                raise Skip("C++ cannot read its symbolic sizes")
            if _is_answered_above_cpp(tensor):
                raise Skip("its __torch_function__ answers a size query before C++ is asked")
            message = f"x{path} has no capsule after a size and stride query"
            raise Violation(message, None, path)


def _require_capsules(subject: Subject, instance: Tensor, primed_from: Primer) -> None:
    try:
        _prime(subject, instance, primed_from)
    except Violation:
        raise Inconclusive("it keeps no capsule; see cache.capsules-are-cached") from None


@check(params=(PRIMED_FROM, REDUCER))
def capsules_are_cached(subject: Subject, primed_from: Primer, reducer: Reducer) -> None:
    """Asking for a size or stride that Python computes leaves a PyCapsule in ``__dict__``.

    Why: C++ keeps a pointer into that capsule, so removing it frees memory that is in use. It
    also shows that the round-trip check really has capsules to cope with.
    Fix: do not clear or replace ``__dict__`` on a live instance; filter a copy of it.
    """
    for instance in fresh_then_copied(reducer, subject.make):
        if not _flags(subject, instance) and _flags(subject, subject.make()):
            continue  # a copy that lost its policy: cache.dispatch-flags-survive reports that
        _prime(subject, instance, primed_from)


@check(params=(AS_PARAM, PRIMED_FROM, REDUCER, TRANSPORT))
def capsules_round_trip(
    subject: Subject, as_param: bool, primed_from: Primer, reducer: Reducer, transport: Transport
) -> None:
    """Cached sizes and strides never block a round trip, and both tensors still report theirs.

    Why: a capsule cannot be pickled, so a model saves before its first forward pass and not after.
    Fix: leave the ``_*_capsule`` and ``_*_capsule_len`` keys out of the state that you copy or
    pickle.
    """
    twin, original = subject.make(as_param=as_param), subject.make(as_param=as_param)
    _require_capsules(subject, original, primed_from)
    copy = expect_preserved(subject, original, transport.by(reducer))
    for name, tensor in (("copy", copy), ("original", original)):
        got, wanted = (shell.without_serials(f"{t.size()}, {t.stride()}") for t in (tensor, twin))
        expect(got == wanted, f"the {name}'s size and stride: expected {wanted}, got {got}")


@check(params=(REDUCER, TRANSPORT))
def source_keeps_capsules(subject: Subject, reducer: Reducer, transport: Transport) -> None:
    """A round trip leaves the original's capsules in place.

    Why: an operator that is running, or another thread, may still point at the arrays in them.
    Fix: filter the capsules out of a copy of ``__dict__``, not out of the instance.
    """
    original = subject.make()
    _require_capsules(subject, original, PRIMED_FROM.values["python"])
    held = {path: (t, set(vars(t))) for path, (t, _) in _flags(subject, original).items()}
    transport(reducer, original)
    for path, (tensor, keys) in held.items():
        lost = sorted((keys - vars(tensor).keys()) & set(shell.CAPSULES))
        expect(not lost, f"the original's x{path} lost {', '.join(lost)}")


@check(params=(AS_PARAM, REDUCER, TRANSPORT))
def dispatch_flags_survive(
    subject: Subject, as_param: bool, reducer: Reducer, transport: Transport
) -> None:
    """A copy still answers size, stride, device and layout queries in Python.

    Why: without its flags the copy reports, for ever, the geometry it had when it was saved.
    Fix: rebuild through the constructor, which passes the flags to ``_make_wrapper_subclass``.
    """
    original = subject.make(as_param=as_param)
    before = _flags(subject, original)
    if not before:
        raise Skip("it has no dispatch flags")
    parts = dict(snapshot.walk(transport(reducer, original), subject.info.ignore))
    for path, (tensor, _) in before.items():
        flags, got = shell.flags_of(tensor), shell.flags_of(parts[path]) if path in parts else {}
        if got != flags:
            raise Violation(f"the flags of x{path}: expected {flags}, got {got}", None, path)


def _uses(subject: Subject) -> dict[str, Callable[[Any], Any]]:
    """Reads whose results a class is tempted to keep."""
    columns = subject.shape[-1] if subject.shape else 1
    rows = subject.shape[0] if subject.shape else 1
    uses: dict[str, Callable[[Any], Any]] = {
        "the value": lambda x: x,
        "x * 1": lambda x: x * 1,
        "x.sum()": lambda x: x.sum(),
        "x.mean()": lambda x: x.mean(),
        "x.abs().max()": lambda x: x.abs().max(),
        "x.norm()": lambda x: x.norm(),
        "x @ m": lambda x: x @ subject.plain((columns, 3)),
        "m @ x": lambda x: subject.plain((3, rows)) @ x,
        "F.linear(m, x)": lambda x: F.linear(subject.plain((3, columns)), x),
        "x.t().contiguous()": lambda x: x.t().contiguous(),
        "x[0]": lambda x: x[0],
        "x.double()": lambda x: x.double(),
    }
    if not is_too_large_to_list(subject):
        uses["x.tolist()"] = lambda x: x.tolist()
    return uses | ({"use(x)": subject.info.use} if subject.info.use else {})


def _results(subject: Subject, tensor: Tensor) -> dict[str, Any]:
    results = {}
    for name, use in _uses(subject).items():
        seed_torch(0)  # a class may round at random
        with may_refuse(), torch.no_grad():
            results[name] = subject.read_all(use(tensor))
    return results


def _expected_results(subject: Subject, value: Tensor) -> dict[str, Any]:
    """What a tensor with this value and no past gives."""
    results = _results(subject, value)
    if subject.info.use and "use(x)" not in results:
        with contextlib.suppress(Skip):
            rebuilt = subject.wrap(value.clone())
            if identical(subject.read(rebuilt), value):
                results = _results(subject, rebuilt) | results
    return results


@check(params=(REDUCER, WRITE))
def no_stale_results(subject: Subject, reducer: Reducer, write: str) -> None:
    """After any kind of write, every operation sees the new value.

    Why: a packed or decoded copy that outlives a write makes training use the old weights.
    Fix: drop the cache in every operation that writes, through views and ``.data`` too. The
    version counter misses some of them.
    """
    old_value = subject.read(subject.make())
    old, old_expected = _results(subject, subject.make()), _expected_results(subject, old_value)
    # After the write, compare only the results that agreed with a plain tensor before it.
    comparable = [name for name in old_expected if name in old]
    comparable = [
        n for n in comparable if not difference(subject, old[n], old_expected[n], SEVERAL_STEPS)
    ]

    def used() -> Any:
        instance = subject.make()
        _results(subject, instance)
        return instance

    pairs = zip(*(fresh_then_copied(reducer, make) for make in (used, subject.make)), strict=False)
    for warm, cold in pairs:
        with refusable(), torch.no_grad():
            for instance in (cold, warm):
                other = subject.make(variant=1)
                seed_torch(0)
                WRITES[write](instance, other)
        value = subject.read(cold)
        if identical(value, old_value):
            raise Inconclusive("this kind of write does not change it")
        if subject.info.use and writes.leaves_the_inputs_range(value):
            raise Skip("this write may put its indices out of range")
        got, unused = _results(subject, warm), _results(subject, cold)
        expected = _expected_results(subject, value)
        for name in (name for name in got if name in unused):
            what = f"{name} after {write}"
            expect_close(got[name], unused[name], f"{what}, if it was computed before", Fault.STALE)
            if name in comparable and name in expected:
                expect_agreement(
                    subject, got[name], expected[name], what, Fault.STALE, SEVERAL_STEPS
                )


@check(params=(REDUCER, TRANSPORT.only("pickle", "save", "deepcopy")))
def round_trip_sees_writes(subject: Subject, reducer: Reducer, transport: Transport) -> None:
    """A second round trip, after a write, carries the new value.

    Why: a state that is packed once makes every later checkpoint a copy of the first.
    Fix: build the state anew for each copy or pickle.
    """
    original = subject.make()
    transport(reducer, original)
    overwrite(subject, original)
    second = transport(reducer, original)
    expect_close(subject.read(second), subject.read(original), "the second copy", VALUE_LOST)


@InScripts.RELEASES
def _dropped(subject: Subject, as_param: bool, reducer: Reducer) -> dict[str, weakref.ref[Any]]:
    """Use an instance, then let go of it."""
    instance = subject.make(as_param=as_param)
    references = {"the instance": weakref.ref(instance)}
    with may_refuse():
        references["a deep copy of it"] = weakref.ref(reducer.deepcopy(instance))
    constants = snapshot.shared_memory(subject.make(variant=1), instance)
    for path, tensor in snapshot.tensors_with_memory(instance, subject.info.ignore).items():
        if path and path not in constants:
            references[f"x{path}"] = weakref.ref(tensor)
    _results(subject, instance)
    return references


def _collect(references: dict[str, weakref.ref[Any]]) -> None:
    # A view holds its base in C++, out of the collector's sight, so each pass frees one layer.
    for _ in range(8):
        if all(reference() is None for reference in references.values()) or not gc.collect():
            return


@check(params=(AS_PARAM, REDUCER))
def freed_when_dropped(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """An instance that was used and dropped is freed, with its inner tensors.

    Why: a cache keyed by the instance keeps every activation alive until memory runs out.
    Fix: keep caches on the instance or behind weak references; ``lru_cache`` on a method is strong.
    """
    references = _dropped(subject, as_param, reducer)
    _collect(references)
    for name, reference in references.items():
        expect(reference() is None, f"{name} is still alive after a full collection", Fault.LEAK)


@check(params=(REDUCER,), level="advisory")
def freed_at_once(subject: Subject, reducer: Reducer) -> None:
    """Freeing an instance does not wait for the garbage collector.

    Why: the collector does not see device memory, so such tensors pile up on a GPU.
    Fix: break the reference cycle: look for views or bound methods kept on ``self``, and for
    recursive closures that capture it.
    """
    gc.disable()  # every cell's global state is restored afterwards
    references = _dropped(subject, False, reducer)
    for name, reference in references.items():
        if reference() is not None:
            _collect(references)
            if reference() is not None:
                raise Inconclusive("it is never freed; see cache.freed-when-dropped")
            raise Violation(f"{name} is freed only by a collection")
