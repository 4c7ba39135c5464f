"""How the shapes of a product's operands hang together, which no schema says."""

from subclass_lab.driving.choices import Choices, Scene, Shape

# For each tensor, in order, a letter for each dimension. A star stands for any number of them.
_PRODUCTS = {
    "linear": ["*k nk n"],
    "mm": ["mk kn"],
    "int_mm": ["mk kn"],
    "addmm": ["n mk kn", "mn mk kn"],
    "bmm": ["bmk bkn"],
    "baddbmm": ["bmn bmk bkn"],
    "addbmm": ["mn bmk bkn"],
    "matmul": ["*k kn", "bmk bkn", "mk bkn", "mk k"],
    "rmatmul": ["kn *k"],
    "mv": ["mk k"],
    "addmv": ["m mk k"],
    "dot": ["k k"],
    "einsum": ["mk kn"],
    "outer": ["m n"],
    "grouped_mm": ["mk bkn b", "bmk bkn", "bmk kn b"],
    "scaled_mm": ["mk kn . . n", "mk kn m1 1n n"],
    "conv1d": ["bcX ocx o"],
    "conv2d": ["bcXY ocxy o"],
    "conv3d": ["bcXYZ ocxyz o"],
    "conv_transpose1d": ["bcX cox o"],
    "conv_transpose2d": ["bcXY coxy o"],
    "conv_transpose3d": ["bcXYZ coxyz o"],
    "convolution": ["bcXY ocxy o", "bcXYZ ocxyz o", "bcX ocx o"],
    "layer_norm": ["*k k k"],
}
# Kernels want multiples of 16, and unequal sizes show a mix-up.
_FREE = {"m": 16, "k": 32, "n": 48, "b": 2, "c": 32, "o": 16, "1": 1}
_FREE |= dict.fromkeys("xyz", 2) | dict.fromkeys("XYZ", 5)
BATCHES = {"matrix": (3,), "vector": (), "3-d": (2, 3), "4-d": (2, 1, 3), "one": (1,), "none": (0,)}


def is_a_product(family: str) -> bool:
    return family in _PRODUCTS


def ranks_for(family: str) -> set[int]:
    """Those that its operands can have."""
    return {len(word) for layout in _PRODUCTS.get(family, ()) for word in layout.split()}


def layouts(family: str, place: int, shape: Shape) -> list[list[str]]:
    """Those in which the tensor at ``place`` can have this shape."""
    every = [layout.split() for layout in _PRODUCTS[family]]
    fitting = (one for one in every if place < len(one))
    return [
        one for one in fitting if len(one[place]) == len(shape) or ("*" in one[place] and shape)
    ]


def shapes_in(layout: list[str], place: int, shape: Shape, batch: Shape) -> list[Shape]:
    word = layout[place]
    sizes = dict(zip(reversed(word), reversed(shape), strict=False))
    batch = shape[:-1] if "*" in word else batch
    sizes = _FREE | ({"m": 0} if batch == (0,) else {}) | sizes
    return [
        tuple(
            n for letter in word.strip(".") for n in (batch if letter == "*" else [sizes[letter]])
        )
        for word in layout
    ]


def of_special(family: str, name: str, scene: Scene, shapes: list[Shape], position: int) -> Choices:
    """For an operand that cannot hold just any values. Empty for the others."""
    shape = shapes[position]
    if name == "offs":
        groups, total = shape[0], shapes[0][0] if len(shapes[0]) == 2 else shapes[1][-1]
        even = [total * (n + 1) // groups for n in range(groups)]
        ends = {"even": even, "first empty": [0, *even[1:]]}
        ends["uneven"] = [min(2 * n + 1, total) for n in range(groups - 1)] + [total]
        return {label: scene.tensor(one, "torch.int32") for label, one in ends.items()}
    if family == "scaled_mm" and position < 2:
        turned = position == 1
        values = scene.values(shape[::-1] if turned else shape, position + 1, "torch.float32")
        dtype = scene.dtype if "float8" in scene.dtype else "torch.float8_e4m3fn"
        return {"usual": f"{values}.to({dtype})" + ".t()" * turned}
    if family == "scaled_mm" and position < 4:
        return {"usual": f"{scene.values(shape, position + 1, 'torch.float32')}.abs()"}
    return {}


def of_window(family: str, name: str, shapes: list[Shape]) -> Choices:
    """The stride, padding and the like of a convolution. Empty for anything else."""
    if family == "layer_norm" and name == "normalized_shape":
        return {"last": repr(list(shapes[0][-1:]))}
    if not (family.startswith("conv") and shapes):
        return {}
    usual = {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}.get(name)
    if usual is None:
        return {}
    count = len(shapes[0]) - 2
    unequal = [usual + 1] + [usual] * (count - 1)
    lists = {"usual": [usual] * count, "more": [usual + 1] * count, "unequal": unequal}
    return {label: repr(one) for label, one in lists.items()}
