"""What the runner needs to know of a subject: its family, above all."""

import contextlib
import math

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._torch import accelerators, dispatch, distributed, files, shell
from subclass_lab._torch.shell import ShellKind
from subclass_lab.bases import AnnotatedTensor, EncodedTensor, ForwardingTensor
from subclass_lab.cell.signals import may_refuse
from subclass_lab.subject import overrides
from subclass_lab.subject.configurations import own_labels
from subclass_lab.subject.inference import ADDITION, COPYING, may_forward
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.address import Address, root_of
from subclass_lab.vocabulary.causes import PROTOCOLS
from subclass_lab.vocabulary.profiles import (
    FORWARDS,
    IS_A_VIEW,
    MIRRORS_BITS,
    Family,
    Profile,
)
from subclass_lab.zoo import controls

_BASES = AnnotatedTensor, EncodedTensor, ForwardingTensor


def profile_of(subject: Subject, address: Address | None) -> Profile:
    info, modules = subject.info, [subject.cls.__module__, *([address.module] if address else [])]
    roots = {module: root for module in modules if (root := root_of(module))}
    if address and address.root:  # a saved specimen is loaded without its module
        roots[address.module] = address.root
    expected, cls = dict(info.expected_failures), subject.cls
    code = (
        overrides.class_files(cls),
        roots,
        overrides.replaced(cls, PROTOCOLS),
        shell.has_dispatch(cls),
        info.ranks,
        _most_ranks(subject),
        _fitting_base(subject),
        math.prod(subject.shape),
        subject.misreports,
        own_labels(subject),
        bool(info.redefines or overrides.arithmetic(cls)),
        cls.__module__.partition(".")[0],
        overrides.other_packages(cls),
        accelerators.has_float64(subject.device),
    )
    return Profile(info.name, _family(subject), subject.notes, expected, *code)


def _most_ranks(subject: Subject) -> tuple[float, str]:
    parts = (part for _, part in snapshot.walk(subject.make()))
    with contextlib.suppress(snapshot.TooLarge):
        if subject.info.ranks or any(map(distributed.belongs_to_ranks, parts)):
            return 0, "it is itself distributed, and has ranks of its own"
    return distributed.most_ranks(subject.device.type)


def _fitting_base(subject: Subject) -> str | None:
    x = subject.make()
    is_special = subject.is_ragged or subject.info.ranks or not subject.has_values
    family = controls.family_of(x)
    if is_special or isinstance(x, _BASES) or family in ("plain", "Parameter"):
        return None
    if not family.endswith("wrapper"):
        return AnnotatedTensor.__name__
    inner = [part for path, part in snapshot.walk(x) if path and isinstance(part, Tensor)]
    forwards = any((part.shape, part.dtype) == (subject.shape, subject.dtype) for part in inner)
    return (ForwardingTensor if forwards and not subject.is_lossy else EncodedTensor).__name__


def _family(subject: Subject) -> Family:
    instance = subject.make()
    parts = [part for _, part in snapshot.walk(instance, subject.info.ignore)]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    shells = [shell.shell_of(t) for t in tensors if shell.kind_of(t) is not ShellKind.COMPOUND]
    # An inner tensor's flags count too: torch treats them as it would the outer one's.
    flags = {name: value for one in reversed(shells) for name, value in one.flags.items()}
    if _mirrors_bits(subject):
        flags.update([MIRRORS_BITS])
    if not shell.has_dispatch(subject.cls) and shell.is_view(instance):
        flags.update([IS_A_VIEW])
    if dispatch.handler_levels(subject.cls) == [dispatch.InterceptingFunctions] and may_forward(
        instance
    ):
        flags.update([FORWARDS])
    unusual = {str(one.dtype) for one in shells if one.dtype not in files.STORAGE_DTYPES}
    dtypes = sorted(name.removeprefix("torch.") for name in unusual)
    name = controls.family_of(instance)
    reads_inner = name.endswith("wrapper") and subject.reader_name not in (COPYING, ADDITION)
    return Family(name, tuple(sorted(flags.items())), tuple(dtypes), reads_inner)


def _mirrors_bits(subject: Subject) -> bool:
    with may_refuse():
        view = subject.wrap(subject.recipe._replace(dtype=torch.complex64).dense()).conj()
        return shell.kind_of(view) is shell.ShellKind.WRAPPER and view.is_conj()
    return False
