"""What the runner needs to know of a subject: its family, and where its code is."""

import contextlib
import inspect

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._process import Stack
from subclass_lab._torch import files, shell
from subclass_lab._torch.shell import ShellKind
from subclass_lab.reducers._mixin import ReducibleMixin
from subclass_lab.runner.cells import Family, Profile
from subclass_lab.subject import targets
from subclass_lab.subject.address import Address
from subclass_lab.subject.instances import Subject
from subclass_lab.zoo import controls


def profile_of(subject: Subject, address: Address | None) -> Profile:
    info, modules = subject.info, [subject.cls.__module__, *([address.module] if address else [])]
    roots = {module: root for module in modules if (root := targets.root_of(module))}
    expected, sources = dict(info.expected_failures), _class_files(subject.cls)
    return Profile(info.name, _family(subject), subject.notes, expected, sources, roots)


def _family(subject: Subject) -> Family:
    instance = subject.make()
    parts = [part for _, part in snapshot.walk(instance, subject.info.ignore)]
    tensors = [part for part in parts if isinstance(part, Tensor)]
    shells = [shell.shell_of(t) for t in tensors if shell.kind_of(t) is not ShellKind.COMPOUND]
    # An inner tensor's flags count too: torch treats them as it would the outer one's.
    flags = {name: value for one in reversed(shells) for name, value in one.flags.items()}
    if _mirrors_bits(subject):
        flags.update([controls.MIRRORS_BITS])
    unusual = {str(one.dtype) for one in shells if one.dtype not in files.STORAGE_DTYPES}
    dtypes = sorted(name.removeprefix("torch.") for name in unusual)
    return Family(controls.family_of(instance), tuple(sorted(flags.items())), tuple(dtypes))


def _mirrors_bits(subject: Subject) -> bool:
    try:
        view = subject.wrap(subject.recipe._replace(dtype=torch.complex64).dense()).conj()
        return shell.kind_of(view) is shell.ShellKind.WRAPPER and view.is_conj()
    except Exception:
        return False


def _own_bases(cls: type) -> list[type]:
    return [b for b in cls.__mro__ if b not in (*torch.nn.Parameter.__mro__, ReducibleMixin)]


def _class_files(cls: type) -> frozenset[str]:
    found = set()
    for base in _own_bases(cls):
        with contextlib.suppress(TypeError, OSError):
            found.add(inspect.getfile(base))
    return frozenset(found)


def passes_through(cls: type, stack: Stack) -> bool:
    """Whether a method of the class is on the stack."""
    members = [member for base in _own_bases(cls) for member in vars(base).values()]
    functions = [inspect.unwrap(getattr(m, "fget", m)) for m in members]
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    lines = {(code.co_filename, line) for code in codes for _, _, line in code.co_lines()}
    return any((frame.file, frame.line) in lines for frame in stack)
