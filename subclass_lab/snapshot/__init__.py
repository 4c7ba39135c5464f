"""The structural state of any tensor: take it, diff it, find what two tensors share.

Nothing here runs the subject's operators or its ``__tensor_flatten__``: they are under test.
"""

from subclass_lab.snapshot.diffing import Difference, diff
from subclass_lab.snapshot.sharing import shared_containers, shared_memory, tensors_with_memory
from subclass_lab.snapshot.taking import Snapshot, take
from subclass_lab.snapshot.walking import TooLarge, attributes, is_under, walk

__all__ = [
    "Difference",
    "Snapshot",
    "TooLarge",
    "attributes",
    "diff",
    "is_under",
    "shared_containers",
    "shared_memory",
    "take",
    "tensors_with_memory",
    "walk",
]
