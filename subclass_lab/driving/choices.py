"""The values that an argument can take beside an instance, as source code.

Each function gives them by label, the usual one first. A label means the same for every shape, so
that a choice can be carried over to another instance.
"""

import math
from typing import NamedTuple

from subclass_lab._torch.schemas import Argument

Shape = tuple[int, ...]
Choices = dict[str, str]

OTHER_DTYPE = "other dtype"
_SIZES = ("size", "shape", "sizes", "output_size", "normalized_shape")
_ORDERS = ("dims", "dim", "source", "destination")
_TEXTS = {
    "equation": ("mk,kn->mn", "mk,kn->nm", "ij,jk"),
    "reduce": ("sum", "mean", "amax"),
    "reduction": ("mean", "sum", "none"),
    "rounding_mode": ("floor", "trunc"),
    "approximate": ("tanh",),
    "padding": ("same", "valid"),
    "mode": ("constant", "nearest", "mean"),
}
_DTYPES = ("float64", "bfloat16", "float16", "float32", "int64", "int32")


class Scene(NamedTuple):
    """The instance that a call is about, and the dimension that the call works along."""

    shape: Shape
    dtype: str
    device: str
    is_new: bool = True
    dim: int = 0

    @property
    def length(self) -> int:
        return self.shape[self.dim] if -len(self.shape) <= self.dim < len(self.shape) else 1

    def values(self, shape: Shape, seed: int, dtype: str = "", shift: float = 0) -> str:
        options = f"seed={seed}" + f", dtype={dtype or self.dtype}" * (
            (dtype or self.dtype) != "torch.float32"
        )
        options += f", shift={shift}" * bool(shift)
        return self.placed(f"values({', '.join([*map(str, shape), options])})")

    def tensor(self, numbers: object, dtype: str = "") -> str:
        dtype = dtype or "torch.int64" * (numbers == [])
        return self.placed(f"torch.tensor({numbers}{f', dtype={dtype}' * bool(dtype)})")

    def placed(self, code: str) -> str:
        return code if self.device == "cpu" else f"{code}.to({self.device!r})"


def is_a_dimension(argument: Argument) -> bool:
    is_named_so = argument.name.rstrip("012").removeprefix("start_").removeprefix("end_")
    return argument.kind == "int" and is_named_so in ("dim", "dimension", "axis", *_ORDERS)


def of_setting(argument: Argument, scene: Scene, is_second: bool) -> Choices:
    """For an argument that holds no tensor. ``is_second``: another dimension comes before it."""
    name, kind = argument.name, argument.kind
    if is_a_dimension(argument):
        rank = len(scene.shape)
        every = [n for n in (0, -1, 1, -2, 2, -3, 3) if -rank - 1 <= n <= rank]
        usual = {"dim0": -2, "dim1": -1}.get(name, every[is_second % len(every)])
        return _listed(usual, *every)
    if kind == "int":
        return _of_whole_number(name, scene.length)
    if kind == "List[int]":
        return _of_whole_numbers(name, scene)
    if kind == "dtype":
        return {"own": scene.dtype} | {one: f"torch.{one}" for one in _DTYPES}
    if kind == "memory_format":
        formats = ["contiguous_format", *["preserve_format"] * argument.takes_none]
        formats += ["channels_last"] * (scene.is_new and len(scene.shape) == 4)
        return {one: f"torch.{one}" for one in formats}
    return {
        "number": _listed(2, 1, 0, -1.5, 0.5),
        "float": _listed(0.5, 2.0, 1.0, 0.0),
        "bool": _listed(*((True, False) if argument.default == "False" else (False, True))),
        "device": {"own": f"torch.device({scene.device!r})"},
        "layout": {"strided": "torch.strided"},
        "str": _listed(*_TEXTS.get(name, ())),
        "List[number]": _listed([2]),
        "List[bool]": _listed([True] * 3),
    }.get(kind, {})


def _listed(*values: object) -> Choices:
    return {repr(value): repr(value) for value in values}


def _written(values: dict[str, object]) -> Choices:
    return {label: repr(value) for label, value in values.items()}


def _of_whole_number(name: str, n: int) -> Choices:
    half = max(n // 2, 1)
    bounds: dict[str, object] = {"half": half, "1": 1, "all": n, "quarter": n // 4}
    from_the_end: dict[str, object] = {"-half": -half, "-1": -1, "all but one": n - 1}
    if name == "start":
        return _written({"0": 0} | bounds | from_the_end | {"-all": -n})
    if name == "end":
        return _written(bounds | from_the_end | {"0": 0, "beyond": n + 3, "open": 2**63 - 1})
    if name in ("length", "split_size", "split_size_or_sections", "k"):
        return _written(bounds | {"over half": half + 1, "0": 0})
    if name in ("index", "padding_idx"):
        return _written({"1": 1, "0": 0, "-1": -1, "last": n - 1})
    return _listed(2, 3, 1) if name in ("chunks", "sections") else _listed(1, 2, 0, -1)


def _of_whole_numbers(name: str, scene: Scene) -> Choices:
    shape, n, rank = list(scene.shape), scene.length, len(scene.shape)
    if name in _SIZES:
        return _written(_reshapings(shape))
    if name in _ORDERS:
        order = list(range(rank))
        whole = {"swapped": [*order[:-2], *order[:-3:-1]], "same": order, "reversed": order[::-1]}
        some = {"first": [0], "last": [-1], "second": [1], "none": []}
        return _written({**some, **whole, "rotated": [-1, *order[:-1]]})
    if name in ("split_sizes", "split_size", "indices"):
        halves = [n // 2, n - n // 2]
        return _written({"halves": halves, "one": [1, n - 1], "whole": [n], "empty": [0, n]})
    strides = [math.prod(shape[dim + 1 :]) for dim in range(rank)]
    lists = {"ones": [1] * rank, "own strides": strides, "twice": [2] + [1] * (rank - 1)}
    return _written({**lists, "1, 1": [1, 1], "2": [2], "2, 2": [2, 2], "more": [2] + [1] * rank})


def _reshapings(shape: list[int]) -> dict[str, object]:
    if not shape:
        return {"same": [], "flat": [-1], "in front": [1]}
    first, *rest = shape
    *rows, last = shape
    return {
        "same": shape,
        "rows": [math.prod(rows), last],
        "rows, inferred": [-1, last],
        "in front": [1, *shape],
        "in the middle": [first, 1, *rest],
        "split rows": [2, first // 2, *rest],
        "split columns": [*rows, 2, last // 2],
        "flat": [-1],
        "last inferred": [*rows, -1],
        "first inferred": [-1, *rest],
        "regrouped": [*shape[1::-1], *shape[2:]],
        "wider": [first // 2, *rest[:-1], 2 * last],
        "twice": [2, *shape],
        "twice, kept": [2] + [-1] * len(shape),
    }


def of_operand(scene: Scene, shape: Shape, seed: int, may_broadcast: bool) -> Choices:
    """A plain tensor that holds data."""
    other = "torch.bfloat16" if scene.dtype == "torch.float32" else "torch.float32"
    found = {"usual": scene.values(shape, seed), OTHER_DTYPE: scene.values(shape, seed, other)}
    if len(shape) > 1:
        found["transposed"] = scene.values((*shape[:-2], shape[-1], shape[-2]), seed) + ".mT"
    if shape:
        found["strided"] = scene.values((*shape[:-1], 2 * shape[-1]), seed) + "[..., ::2]"
    if may_broadcast:
        shapes = {"row": shape[-1:], "column": (*shape[:-1], 1), "0-d": (), "one": (1,)}
        shapes |= {"batched": (2, *shape), "first": (*shape[:1], *[1] * (len(shape) - 1))}
        found |= {label: scene.values(one, seed) for label, one in shapes.items()}
    return found


def of_positions(scene: Scene, n: int) -> Choices:
    """A tensor of positions below ``n``."""
    some = [n - 1, 0, min(1, n - 1)]
    numbers = {"some": some, "one": [n - 1], "none": [], "0-d": n - 1, "twice": [0, 0]}
    numbers |= {"negative": [-1, 0], "matrix": [some, some[::-1]], "in order": [0, some[2]]}
    found = {label: scene.tensor(one) for label, one in numbers.items()}
    found["all"] = scene.placed(f"torch.arange({n - 1}, -1, -1)")
    found["of its rank"] = f"{found['some']}.view({[1] * (len(scene.shape) - 1) + [-1]})"
    return found | {"int32": scene.tensor(some, "torch.int32")}


def of_mask(scene: Scene, shape: Shape) -> Choices:
    numbers = scene.placed(f"torch.arange({math.prod(shape)}).view({list(shape)})")
    return {"some": f"({numbers} % 3 != 1)", "none": f"({numbers} < 0)", "all": f"({numbers} >= 0)"}


def of_index_list(scene: Scene) -> Choices:
    """What ``aten.index`` takes."""
    rows, columns = (*scene.shape, 1, 1)[:2]
    first, second = of_positions(scene, rows), of_positions(scene, columns)
    found = {label: f"[{one}]" for label, one in first.items()}
    found |= {f"columns, {label}": f"[None, {second[label]}]" for label in ("some", "one", "none")}
    found["both"] = f"[{first['some']}, {second['some']}]"
    for label, shape in {"rows": (rows,), "elements": scene.shape}.items():
        found[f"mask of {label}"] = f"[{of_mask(scene, shape)['some']}]"
    return found | {"mask of columns": f"[None, {of_mask(scene, (columns,))['some']}]"}


def of_key(scene: Scene) -> Choices:
    """What goes between the brackets."""
    rows, columns = (*scene.shape, 1, 1)[0], (1, *scene.shape)[-1]

    def along(n: int) -> Choices:
        half, tensors = max(n // 2, 1), of_positions(scene, n)
        written = [f":{half}", "0", "-1", f"{half}:", "1:", ":", ":1", ":0", "::2", f"-{half}:"]
        keys = dict(enumerate([*written, f"[{n - 1}, 0]", "[0]", "[]"]))
        found = {str(label): key for label, key in keys.items()}
        arrays = {"array": f"np.array([{n - 1}, 0])", "NumPy's": "np.int64(0)"}
        found |= arrays | {"array of bools": f"np.arange({n}) % 2 == 0"}
        found |= {label: tensors[label] for label in ("some", "one", "none", "0-d", "matrix")}
        return found | {f"mask, {label}": one for label, one in of_mask(scene, (n,)).items()}

    found = along(rows)
    found |= {f"{label}, in a tuple": f"{key}," for label, key in found.items()}
    found |= {f"{label}, last": f"..., {key}" for label, key in along(columns).items()}
    others = ("None", "...", "()", "True", ":, None", "None, 0", "0, 0", ":, 0", "0, :1", "1:, :1")
    return found | {key: key for key in others} | {"mask": of_mask(scene, scene.shape)["some"]}
