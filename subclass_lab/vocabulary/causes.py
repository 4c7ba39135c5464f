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
    NON_FINITE = "NaN or infinity"
    PRECISION = "precision"  # of a plain result: within the class's encoding error, and unbiased
    LOST_WRITE = "lost write"
    NO_GRADIENT = "missing gradient"
    EXTRA_GRADIENT = "extra gradient"


OF_GEOMETRY = (Aspect.MISREPORTED, Aspect.SHAPE, Aspect.DTYPE)


class Fault(enum.Enum):
    """A kind of mistake. ``diagnosis/advice.py`` has the heading and the fix of each."""

    CHECK = "fails the check"
    RAISES = "raises"
    ACCIDENT = "raises by accident"
    LACKS_OPERATOR = "refuses"
    # These three are no fault of the class. They say why a cell that applies has no verdict.
    NOT_RUN = "not run"  # for want of time, of ranks or of a library
    INCONCLUSIVE = "inconclusive"
    TORCH_FAILS = "plain tensors fail too"
    RECURSES = "recurses without end"
    CRASHES = "crashes"
    HANGS = "hangs"
    OUTGROWS = "takes too much memory"
    OWN_DEEPCOPY = "its __deepcopy__ goes wrong"
    OWN_COPY = "its __copy__ goes wrong"
    OWN_PICKLING = "its pickling goes wrong"
    OWN_METHOD = "goes wrong in its override of"
    FLATTENING = "flattening loses state"
    ROUND_TRIP_LOSES = "a round trip loses"
    OPERATION_DROPS = "an operation drops"
    RESETS = "an operation resets"
    TAKES_ONE_FOR_BOTH = "takes one operand's metadata for both"
    ROWS_MISLABELLED = "rows get the entries of other rows"
    SMALL_STEPS_LOST = "small steps are lost"
    CHANGES_INPUT = "changes its input"
    SHARES_STATE = "shares"
    COPY_IS_ORIGINAL = "a deep copy is the original"
    IDENTITY_LOST = "one instance becomes two"
    CYCLE_BROKEN = "a cycle is broken"
    VIEWS_SEPARATE = "copied views share no memory"
    VIEWS_ARE_COPIES = "views are copies"
    RESULTS_SHARE = "a result shares memory with its operand"
    IN_PLACE_VIEW = "an in-place view goes wrong"
    WRITES_ARE_LOST = "a write is lost"
    WRITES_INTO_PLAIN = "a write into a plain tensor goes wrong"
    KEYWORDS_DROPPED = "keyword arguments are dropped"
    WRONG_OPERATOR = "wrong operator"
    WRONG_HANDLER = "wrong handler"
    CUSTOM_OPERATOR = "opcheck fails for"
    OWN_CALL = "goes wrong in its method"
    COPY_BEHAVES_OTHERWISE = "its methods give something else on"
    INCONSISTENT = "an instance is inconsistent"
    REDEFINES = "it gives another meaning to operators"
    DEFAULT_DTYPE = "its factory follows the default dtype"
    ZERO_SCALE = "a scale of zero turns zeros into NaN"
    WRONG_FALLBACK = "the fallback gives wrong"
    IMPRECISE = "plain results are imprecise"
    NO_PARAMETER = "it cannot be a Parameter"
    GRAPH_BREAK = "its handler breaks compiled graphs"
    LAZY_BITS = "the conjugate bits are not mirrored"
    MISREPORTS = "it reports another shape or dtype than it holds"
    WRONG_SHAPES = "results have wrong shapes"
    NAMES_LOST = "named results lose their names"
    GRAPH_CUT = "the graph is cut"
    HOOKS_BYPASSED = "saved-tensor hooks are bypassed"
    STALE = "a stale result"
    LEAK = "a leak"
    DTYPE_NOT_CONVERTED = "the dtype is not converted"
    DATA_SETTER = "the data setter goes wrong"
    LEFT_BEHIND = "a move leaves part of it behind"
    MOVE_CHANGES = "a move changes it"
    MOVES_THE_ORIGINAL = "a move takes part of the original along"
    NOT_PINNED = "it is not pinned"
    MIXES_DEVICES = "mixes devices"
    MISPLACES = "puts a tensor on the wrong device"
    COLLECTIVE_LOST = "what a collective writes is lost"
    RANKS_APART = "its ranks read different values"
    SHARDS_ARE_PLAIN = "its shards lose the class"
    GATHER_HOOKS = "its all-gather hooks go wrong"
    SHORT_PARTS = "its all-gather parts are short"
    GATHERED_DTYPE = "its all-gather hooks ignore the dtype"
    GATHERED_IS_KEPT = "its gathered weight is not freed"
    RELEASED_TOO_EARLY = "its gathered parts are released too early"
    ROWS_DEPEND = "its rows are not independent"
    ENCODES_AGAIN = "its own value is encoded again"
    ROUNDS_APART = "each rank rounds in its own way"
    FACTORY_IS_OFF = "its factory is further from its input than its bits explain"


# The methods through which a class takes part in round trips, the more telling first.
PROTOCOLS = {
    "__setstate__": Fault.OWN_PICKLING,
    "__getstate__": Fault.OWN_PICKLING,
    "__reduce_ex__": Fault.OWN_PICKLING,
    "__deepcopy__": Fault.OWN_DEEPCOPY,
    "__copy__": Fault.OWN_COPY,
}

GATHER_HOOKS = dict.fromkeys(("fsdp_pre_all_gather", "fsdp_post_all_gather"), Fault.GATHER_HOOKS)

# What most checks take for granted, and the one check that reports each.
BASIC_FACTS = {
    Fault.MISREPORTS: "metadata.reports-its-value",
    Fault.NO_PARAMETER: "parameter.wraps-an-instance",
    Fault.WRITES_ARE_LOST: "aliasing.in-place-lands",
    Fault.FACTORY_IS_OFF: "metadata.factory-uses-its-bits",
}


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
DEVICE_LOST = Cause(Fault.ROUND_TRIP_LOSES, Aspect.DEVICE)
TYPE_LOST = Cause(Fault.OPERATION_DROPS, Aspect.TYPE)
WRONG_WRITES = Cause(Fault.WRONG_FALLBACK, "writes")
