"""What differs, and why cells fail together: typed values, with no torch."""

import enum
from typing import NamedTuple


class Aspect(enum.StrEnum):
    """A kind of difference. The values are public, as ``snapshot.Difference.aspect``."""

    # Of an object's state
    MISSING = "missing"
    ADDED = "added"
    TYPE = "type"
    VALUE = "value"
    ELEMENTS = "elements"
    SHAPE = "shape"
    DTYPE = "dtype"
    DEVICE = "device"
    LAYOUT = "layout"
    STRIDE = "stride"
    OFFSET = "offset"
    FLAGS = "dispatch flags"
    BITS = "conj and neg bits"
    PARAMETER = "Parameter status"
    REQUIRES_GRAD = "requires_grad"
    IS_LEAF = "is_leaf"
    # Of a run on instances, against the same run on plain tensors
    COUNT = "number of results"
    NAMES = "names of results"
    MISREPORTED = "reported shape or dtype"
    UNREADABLE = "readability"
    LOST_WRITE = "lost write"
    NO_GRADIENT = "missing gradient"
    EXTRA_GRADIENT = "extra gradient"


class Fault(enum.Enum):
    """A kind of mistake."""

    CHECK = "fails the check"
    RAISES = "raises"
    RECURSES = "recurses without end"
    CRASHES = "crashes"
    HANGS = "hangs"
    ROUND_TRIP_LOSES = "a round trip loses"
    OPERATION_DROPS = "an operation drops"
    RESETS = "an operation resets"
    CHANGES_INPUT = "changes its input"
    SHARES_STATE = "shares"
    COPY_IS_ORIGINAL = "a deep copy is the original"
    IDENTITY_LOST = "one instance becomes two"
    CYCLE_BROKEN = "a cycle is broken"
    VIEWS_SEPARATE = "copied views share no memory"
    DETACH_COPIES = "detach copies"
    VIEWS_ARE_COPIES = "views are copies"
    IN_PLACE_VIEW = "an in-place view goes wrong"
    WRITES_ARE_LOST = "a write is lost"
    WRITES_INTO_PLAIN = "a write into a plain tensor goes wrong"
    WRONG_OPERATOR = "wrong operator"
    WRONG_SHAPES = "results have wrong shapes"
    NAMES_LOST = "named results lose their names"
    GRAPH_CUT = "the graph is cut"
    HOOKS_BYPASSED = "saved-tensor hooks are bypassed"
    STALE = "a stale result"
    LEAK = "a leak"
    DTYPE_NOT_CONVERTED = "the dtype is not converted"
    DATA_SETTER = "the data setter goes wrong"


class Cause(NamedTuple):
    """Cells of one subject with equal causes are one finding.

    Attributes:
        about: the check, operator or exception that it concerns.
        where: a path in the instance's state, or the class's own line.
    """

    fault: Fault
    about: str = ""
    where: str = ""

    def __str__(self) -> str:
        return f"{self.fault.value} {self.about}".strip() + f" at {self.where}" * bool(self.where)


VALUE_LOST = Cause(Fault.ROUND_TRIP_LOSES, "the value")
