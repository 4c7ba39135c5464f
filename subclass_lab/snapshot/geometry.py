"""How a tensor's elements lie in its memory."""

from torch import Tensor

from subclass_lab._torch import shell


def is_packed(tensor: Tensor) -> bool:
    """Whether the elements fill a block of memory, in any order."""
    if shell.kind_of(tensor) is shell.ShellKind.COMPOUND:
        return True
    described = shell.shell_of(tensor)
    pairs = zip(described.stride, described.size, strict=True)
    step = 1
    for stride, size in sorted(p for p in pairs if type(p[0]) is type(p[1]) is int and p[1] > 1):
        if stride != step:
            return False
        step *= size
    return True
