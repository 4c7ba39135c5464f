"""The mistake behind a finding in a few words, and what mends it. Both come from its cause."""

from collections.abc import Sequence
from typing import NamedTuple

from subclass_lab.vocabulary.causes import PROTOCOLS, Aspect, Cause, Fault
from subclass_lab.vocabulary.cells import Cell
from subclass_lab.vocabulary.harms import is_unusual

MIXIN = (
    "inherit `subclass_lab.reducers.ReducibleMixin`, first among the bases: "
    "this cell was run again with it, and passed."
)
_UNDER_DDP = (
    "DDP joins the weights with `view` and `cat`, broadcasts that and copies it back, so return a "
    "plain tensor from `cat`."
)
# Where the line says more than any advice could, and the check's own is about another mistake.
_SEEN_IN_ITS_CODE = {Fault.ACCIDENT, Fault.WRONG_OPERATOR, Fault.WRONG_HANDLER, Fault.OWN_CALL}
LAYER = "Use `subclass_lab.reducers` in place of the stock function: this cell passes with it."
# For the faults of torch that have a cause of their own.
OF_TORCH = {
    Fault.LAZY_BITS: "Torch ignores an inner tensor's conjugate and negative bits. Mirror them on "
    "the wrapper, with `torch._C._set_conj` and `torch._C._set_neg`.",
    Fault.GRAPH_BREAK: "Dynamo goes wrong after a graph break inside `__torch_function__`. Find "
    "the break with `fullgraph=True`, and write the handler without it.",
}


class Advice(NamedTuple):
    """Templates. ``wrapper_fix`` follows ``fix`` for a class with ``__torch_dispatch__``.

    With no ``heading``, the symptom says it all; with no ``fix``, that of the check says more.
    """

    heading: str
    fix: str = ""
    wrapper_fix: str = ""


ADVICE = {
    Fault.LACKS_OPERATOR: Advice(
        "",
        "Implement {about}: copies, checkpoints or modules cannot do without it.",
    ),
    Fault.CRASHES: Advice(
        "",
        "At the line above, or at the last step of the script, it touches memory that is not "
        "there.",
        "A wrapper's own storage and `data_ptr()` are null; go through the inner tensors.",
    ),
    Fault.OUTGROWS: Advice(
        "", "Look for a result or a table that grows with the square of the input."
    ),
    Fault.HANGS: Advice(
        "",
        "At the line above, or at the last step of the script, it loops or waits: for a lock that "
        "it holds, or for another rank. If it is only slow, raise --timeout, or use `setup`.",
    ),
    Fault.OWN_DEEPCOPY: Advice(
        "its `__deepcopy__` gives no faithful, independent copy",
        "Make a new leaf of your type, enter it into `memo`, and give it deep copies, made with "
        "`memo`, of the data, of `.grad` and of every attribute that `__getstate__` gives. Keep "
        "`requires_grad`, and leave the original as it is.",
    ),
    Fault.OWN_COPY: Advice(
        "its `__copy__` gives no faithful copy",
        "Make a new leaf of your type on the same data, with a `__dict__` of its own that holds "
        "every attribute. Keep `requires_grad`, and leave the original as it is.",
    ),
    Fault.OWN_PICKLING: Advice(
        "it does not come through its own {methods} whole",
        "Carry the data as the very tensors, with no clone, cast or stored device, and "
        "`requires_grad` and every attribute unchanged. Leave out only "
        "what cannot be pickled, such as torch's `_*_capsule` entries, name only plain classes "
        "and functions, and edit a copy of `__dict__`, never the live instance.",
    ),
    Fault.FLATTENING: Advice(
        "flattening loses part of it",
        "List each inner tensor in `__tensor_flatten__`, each member of a tuple too, and put the "
        "attributes that hold no tensor into the context. Restore both in `__tensor_unflatten__`.",
    ),
    Fault.ROUND_TRIP_LOSES: Advice("a round trip loses {what}"),
    Fault.OPERATION_DROPS: Advice(
        "",
        "Hand it on to each new result, from an operand found in lists and keywords too. Leave a "
        "result that is one of the operands as it is.",
    ),
    Fault.RESETS: Advice(
        "{what} is reset to its default",
        "Pass each attribute to the constructor wherever you build a new instance.",
    ),
    Fault.CHANGES_INPUT: Advice(
        "reading an instance changes {what}",
        "Build a result's metadata from copies, and set nothing on a tensor that was passed in, "
        "not even when the operation returns it. If this is a log, `ignore` the path.",
    ),
    Fault.SHARES_STATE: Advice(
        "a copy shares {what} with its original",
        "Give each copy and each result its own copy of {what}, down to the tensors and lists in "
        "it. Do not assign the original's to a result that has just been deep-copied.",
    ),
    Fault.COPY_IS_ORIGINAL: Advice("a deep copy is the original"),
    Fault.IDENTITY_LOST: Advice("one instance becomes two"),
    Fault.CYCLE_BROKEN: Advice("a cycle does not survive"),
    Fault.VIEWS_SEPARATE: Advice("a tensor and its view no longer share memory"),
    Fault.VIEWS_ARE_COPIES: Advice(
        "a view is a copy, so a write to it is lost",
        "Let views, `detach()` and `.data` use the memory of their base. If the format cannot, "
        "raise when such a view is made or written to. If the copy is on purpose, accept this "
        "finding in a baseline.",
        "Wrap a view of the inner tensor, and write into inner tensors instead of replacing them.",
    ),
    Fault.RESULTS_SHARE: Advice(
        "a result shares memory with its operand",
        "Give each result that is no view memory of its own, in every part that a write changes.",
    ),
    Fault.IN_PLACE_VIEW: Advice(
        "its shape and its contents part ways",
        "Reshape the tensor and its data together in `t_`, `unsqueeze_`, `resize_` and a resized "
        "`out=`, or raise.",
        "`return_and_correct_aliasing` updates the wrapper for most of them.",
    ),
    Fault.WRITES_ARE_LOST: Advice(
        "in-place writes are lost",
        "Store the result of an in-place operation back into the instance, or raise.",
        "An operator's `_schema` says which of its arguments must be encoded again.",
    ),
    Fault.WRITES_INTO_PLAIN: Advice(
        "a write into a plain tensor goes wrong",
        "Run the operator once, on the plain tensor itself, and return that tensor.",
    ),
    Fault.KEYWORDS_DROPPED: Advice(
        "its handler drops keyword arguments",
        "Pass `kwargs` on, with the instances in it unwrapped as those in `args` are.",
    ),
    Fault.CUSTOM_OPERATOR: Advice("the custom operator {about} fails opcheck"),
    Fault.COPY_BEHAVES_OTHERWISE: Advice(
        "its methods give something else on {about}",
        "Carry every cache whole, or leave it out whole, so that the copy fills it again.",
    ),
    Fault.INCONSISTENT: Advice(
        "",
        "Work out the metadata that describes the values again in this operation, or drop it.",
    ),
    Fault.REDEFINES: Advice(
        "it gives another meaning to arithmetic",
        "If that is on purpose, list those operators in the info, as in "
        '`redefines=["add", "mul"]`. They are then held to what its own methods are. If not, '
        "make them give what they give for plain tensors.",
    ),
    Fault.DEFAULT_DTYPE: Advice("what its factory makes depends on the default dtype"),
    Fault.ZERO_SCALE: Advice(
        "a scale of zero turns zeros into NaN",
        "Give the scale a floor, such as the smallest normal number of its dtype.",
    ),
    Fault.WRONG_FALLBACK: Advice(
        "its fallback gives wrong {about}",
        "The code that operators without a handler of their own share is at fault. Run the "
        "operator once, with all of its arguments and keywords.",
        "Decode each operand, and store all that is written: every part, without bias, zeros too.",
    ),
    Fault.IMPRECISE: Advice(
        "plain results are less precise than their dtype",
        "They are off by less than the encoding's error, and without bias. If that is by design, "
        "declare `rtol` or `atol` in the SubclassInfo.",
    ),
    Fault.MISREPORTS: Advice(
        "it reports another shape or dtype than it holds",
        "Torch copies and loads only the bytes, and not the scales beside them. "
        "Report the shape and dtype of the value, which takes a wrapper subclass. If showing the "
        "packed storage is by design, give a `to_dense` that returns that storage.",
    ),
    Fault.WRONG_SHAPES: Advice(
        "a result reports another shape or dtype than it holds",
        "Build each result from the shape and dtype of what it holds, not from the input's.",
    ),
    Fault.NAMES_LOST: Advice(
        "named results lose their names",
        "Rebuild a result with `type(result)(items)`, or map over it with pytree.",
    ),
    Fault.GRAPH_CUT: Advice(
        "no gradient gets through",
        "Above autograd, wrap results with `as_subclass`, never with a constructor that detaches, "
        "and compute with differentiable operations or an autograd Function.",
    ),
    Fault.HOOKS_BYPASSED: Advice(
        "saved-tensor hooks are bypassed",
        "Save every tensor that backward needs with `ctx.save_for_backward`, and install no hooks "
        "of your own.",
    ),
    Fault.STALE: Advice(
        "a cached result outlives a write",
        "Drop the cache in every operation that writes, through views and `.data` too. The "
        "version counter misses some of them.",
    ),
    Fault.LEAK: Advice(
        "it is never freed",
        "Keep caches on the instance or behind weak references; `lru_cache` on a method is strong.",
    ),
    Fault.DTYPE_NOT_CONVERTED: Advice("`Module.to(dtype)` leaves it half converted"),
    Fault.DATA_SETTER: Advice(
        "`x.data = y` keeps the old contents",
        "Write a `data` setter that takes over every tensor and attribute of the other, or raises. "
        "Offloading hooks assign to `.data`, and so may `Module.to`.",
    ),
    Fault.LEFT_BEHIND: Advice(
        "a move to another device leaves part of it behind",
        "Move every tensor that it holds, in `to`, `cpu`, `cuda` and `type_as` alike.",
        "All of them arrive as `aten._to_copy`: pass its `device` on to each inner tensor.",
    ),
    Fault.MOVE_CHANGES: Advice(
        "a move to another device changes it",
        "Move the stored tensors as they are. Do not decode, encode or cast on the way.",
    ),
    Fault.MOVES_THE_ORIGINAL: Advice(
        "a move takes part of the original along",
        "Give the result new containers for what it holds. Do not move their tensors in place.",
    ),
    Fault.ROWS_DEPEND: Advice("it declares `independent_rows`, but its rows depend on each other"),
    Fault.NOT_PINNED: Advice(""),
    Fault.MIXES_DEVICES: Advice(
        "it mixes tensors of two devices",
        "Make each tensor and generator on the device of the data, with `new_zeros` or "
        "`device=`, and keep none across a move. The source of `copy_` may be on any device.",
    ),
    Fault.MISPLACES: Advice(
        "it puts a tensor on the wrong device",
        "Put every part of a result on the device of the operands, or on the `device=` that "
        "the call names.",
    ),
    Fault.COLLECTIVE_LOST: Advice(
        "what a collective writes is lost",
        "Run the collective on the memory that holds the value; or wait for it, and then store "
        "what it wrote; or raise.",
        "A `c10d` operator writes its first argument, though its schema does not say so, and "
        "returns before it has finished. A `recv` can be waited for only once, so return "
        "a finished work in its place.",
    ),
    Fault.RANKS_APART: Advice(
        "its ranks read different values",
        "Make a write on every rank that holds the element, and reduce a result before it leaves "
        "the class as a number or a plain tensor.",
    ),
    Fault.SHARDS_ARE_PLAIN: Advice(
        "its shards lose the class",
        "Keep the type and the metadata in `chunk`, `narrow`, `view`, `clone`, `new_zeros` and "
        "`empty_like`, which is how FSDP2 and DTensor make shards; or raise.",
    ),
    Fault.GATHER_HOOKS: Advice(
        "its all-gather hooks go wrong",
        "Send the shard as it is at each call, an empty one too; with uneven shards, torch wants "
        "every part in the padded shard's shape. Build the weight from the gathered parts alone, "
        "with its metadata, and when given `out`, fill that.",
    ),
    Fault.SHORT_PARTS: Advice(
        "its all-gather hook sends a short shard",
        "Take `(mesh, outer_size, outer_stride, module, mp_policy)` in `fsdp_pre_all_gather`, and "
        "pad each part to the rows of the first rank.",
    ),
    Fault.GATHERED_DTYPE: Advice("its all-gather hooks ignore mixed precision"),
    Fault.GATHERED_IS_KEPT: Advice("the gathered weight is never freed"),
    Fault.RELEASED_TOO_EARLY: Advice("it lets FSDP2 free memory that its weight needs"),
    Fault.ENCODES_AGAIN: Advice(
        "its value moves when it is written back",
        "Let a decoded value encode to the same parts again, and do not decode where an instance "
        "is copied. If the format cannot do the first, accept this finding in a baseline.",
    ),
    Fault.ROUNDS_APART: Advice(
        "each rank rounds in its own way, so the replicas drift apart",
        "Ranks have seeds of their own. Draw the rounding noise from a `torch.Generator` that is "
        "seeded alike on every rank, such as by a count of the steps; or round to nearest and keep "
        "the remainder.",
    ),
    Fault.FACTORY_IS_OFF: Advice("its factory is further from its input than its bits explain"),
    Fault.TAKES_ONE_FOR_BOTH: Advice("one operand's metadata is taken for both"),
    Fault.ROWS_MISLABELLED: Advice("{what} does not follow the rows"),
    Fault.SMALL_STEPS_LOST: Advice("it does not learn at a small learning rate"),
}


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def of_check(cell: Cell, has_dispatch: bool) -> str | None:
    return _joined(cell.fix, cell.wrapper_fix * has_dispatch)


def _filled(cause: Cause, methods: Sequence[str] = ()) -> Advice:
    pickling = [f"`{name}`" for name in methods if PROTOCOLS.get(name) is Fault.OWN_PICKLING]
    what = f"x{cause.where}" if cause.where else cause.about
    what = what if cause.where or what.startswith(("the", "added")) else f"its {what}"
    words = {**cause._asdict(), "what": what, "methods": " and ".join(reversed(pickling))}
    return Advice(*(text.format(**words) for text in ADVICE.get(cause.fault, Advice(""))))


def mistake_of(cause: Cause, methods: Sequence[str] = ()) -> str | None:
    return _filled(cause, methods).heading or None


def fix_for(
    cause: Cause, cell: Cell | None, has_dispatch: bool, aspect: Aspect | None = None
) -> str | None:
    """None where no advice is known to fit. That of a user's own check always does."""
    _, fix, wrapper_fix = _filled(cause)
    if cell and cell.source and cell.fix:
        return of_check(cell, has_dispatch)
    if cause.fault is Fault.OPERATION_DROPS and (not cause.where or aspect is Aspect.ELEMENTS):
        return None  # no attribute is gone: the type is, or a part has other values
    if fix:
        under_ddp = _UNDER_DDP * bool(cause.fault is Fault.ENCODES_AGAIN and cell and cell.ranks)
        return _joined(fix, under_ddp, wrapper_fix * has_dispatch)
    return of_check(cell, has_dispatch) if cell and _is_what_it_checks(cause, cell) else None


def _is_what_it_checks(cause: Cause, cell: Cell) -> bool:
    if cause.fault is Fault.OWN_METHOD:
        return cause.about in cell.methods
    if cause.fault is Fault.RECURSES:
        return cell.reducer is not None
    if cause.fault is Fault.RAISES:
        return cell.level == "required" and not is_unusual(cell.id)
    return cause.fault not in _SEEN_IN_ITS_CODE


def _joined(*texts: str) -> str | None:
    return " ".join(sentence(text) for text in texts if text) or None
