"""Sizes, dimensions and views that kernels treat apart."""

import contextlib

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import Skip, expect, expect_none
from subclass_lab.oracle.programs import Twins, error_in, lines, operands
from subclass_lab.subject.forms import Make
from subclass_lab.subject.inference import LOSSY_LIMIT, relative_error
from subclass_lab.subject.instances import Shape, Subject, probing
from subclass_lab.vocabulary.checks import Param, check

_AT_ANY_SHAPE = lines("""
    F.linear(p, x)
    F.linear(v, x, p @ v)
    F.linear(p[None, :1], x)
    x @ m
    p.t() @ x
    x.t().contiguous()
    x.sum(0), x.sum(-1)
    x * p + y
    x[-1:].clone()
    x.clone()
    x.copy_(y)
    x.add_(p)
""")
_TILES = (16, 32, 64, 128)
_SHAPES = [(1, 32), (32, 1), (1, 1), (3, 3), (7, 13), (33, 65), *((n, n) for n in _TILES)]
_SHAPES += [(16, 128), (128, 32)]


def _maker(subject: Subject, shape: Shape) -> Make:
    if len(subject.recipe.shape) != 2:
        raise Skip("it is not built from a matrix")
    subject.make_shaped(shape)
    return lambda variant: subject.make_variant(shape, variant)


@check(params=(Param("shape", {f"{r}x{c}": (r, c) for r, c in _SHAPES}),), level="optional")
def special_shapes(subject: Subject, shape: Shape) -> None:
    """Products, reductions and writes are right on one row, on squares, on tiles and on odd sizes.

    Why: kernels branch on these, and on a square a scale fits the wrong axis with no error.
    Fix: keep the axis and the block size as state; never work them out from a shape.
    """
    make = _maker(subject, shape)
    if subject.info.from_dense and subject.encoding_error < LOSSY_LIMIT:
        dense = subject.recipe._replace(shape=shape).dense()
        value = subject.read(subject.wrap(dense.clone()))
        error = relative_error(value, dense) if value.shape == dense.shape else 0.0
        is_near = error < max(LOSSY_LIMIT / 10, 8 * subject.rounding_error(subject.dtype))
        expect(is_near, f"built at this shape, it is off by {error:.0%} of its largest value")
    Twins(subject, make).expect(_AT_ANY_SHAPE)


@InScripts.LEFT_OUT
def _runs_at(subject: Subject, program: str, size: int) -> bool:
    with contextlib.suppress(Skip), probing():
        return not error_in(program, operands(subject, program, _maker(subject, (size, size))))
    return False


@check(params=(Param.of("size", *_TILES),), level="optional")
def no_gap_among_shapes(subject: Subject, size: int) -> None:
    """A product that runs on squares of half and of twice a size runs at that size too.

    Why: a weight whose shape happens to be that of a block is taken for another format.
    Fix: keep the block size as state; never work it out from a shape.
    """
    make = _maker(subject, (size, size))
    products = ("F.linear(p, x)", "x @ m")
    around = [p for p in products if _runs_at(subject, p, size // 2)]
    if not around:
        raise Skip("it runs no product at half this size")
    for program in around:
        error = error_in(program, operands(subject, program, make))
        if error and _runs_at(subject, program, 2 * size):
            expect_none(error, f"`{program}` runs at {size // 2} and {2 * size}, but at {size}")


@check(level="optional")
def empty_operands(subject: Subject) -> None:
    """An operand with no elements counts towards the shape and the dtype of a result.

    Why: a cache starts out empty, and an expert may get no token.
    Fix: pass empty operands on to torch; do not filter them out or return early.
    """
    Twins(subject).expect("""
        torch.cat([x[:0], y])
        torch.cat([x, p[:0].double()])
        torch.cat([x[:0], y[:0]], -1)
        torch.cat([x[..., :0], y, x[..., :0]], -1)
        torch.cat([p.new_empty(0), x])
        torch.cat([x, x.new_empty(0)], -1)
        torch.stack([x[:0], y[:0]])
        F.linear(p[:0], x)
        x[:0] + v
        x[:0].sum(0)
        x.split([0, len(x)])
        x[:0].copy_(y[:0])
    """)


@check(level="optional")
def dimensions_in_any_order(subject: Subject) -> None:
    """Dimensions may be negative, and a list of them may be in any order.

    Why: ``dim == 0`` misses ``-2``, and kept dimensions that are put back in turn land elsewhere.
    Fix: take each dimension modulo the rank, and sort a list before you loop over it.
    """
    with_three = lines("""
        z.sum((1, 0), keepdim=True), z.sum((-1, 0), keepdim=True), z.sum((-2, -3))
        z.mean((1, 0), keepdim=True), z.mean((2, -3))
        z.amax((-2, 0), keepdim=True)
        z.var((1, 0), keepdim=True)
        z.permute(-1, 0, -2), z.movedim(-1, 0), z.transpose(-1, -3)
        z.flip((-1, 0)), z.roll((1, 2), (-1, 0))
        z[:1, :1].squeeze((1, -3))
        z.flatten(-3, -2)
    """)
    on_the_first = lines("""
        x.select(d, 1)
        x.narrow(d, 1, 2), x.narrow(d, -2, 2)
        x.split(1, d), x.chunk(2, d), x.unbind(d)
        torch.cat([x, y], d), torch.stack([x, y], d)
        x.transpose(-1, d), x.unsqueeze(d), x.unsqueeze(-1)
        x.sum(d), x.softmax(d), x.cumsum(d)
        x.index_select(d, torch.tensor([1], device=x.device))
        x.size(d), x.size(-1), x.shape[d:].numel(), x.size().numel()
    """)
    programs = [f"z = torch.stack([x, y]); {program}" for program in with_three]
    Twins(subject).expect(programs + [f"d = -x.dim(); {program}" for program in on_the_first])


@check(level="optional")
def rows_by_tensor(subject: Subject) -> None:
    """Rows can be picked by a mask, and by a tensor of positions.

    Why: metadata that is indexed as a list takes a slice or a number, and fails on these.
    Fix: turn the index into positions first, with ``torch.arange(len(x))[index]``.
    """
    Twins(subject).expect("""
        x[torch.arange(len(x), device=x.device) % 2 == 0]
        x[torch.tensor([1, 0, 1], device=x.device)]
        x[torch.tensor([-1], device=x.device), ...]
        x[torch.tensor(1, device=x.device)]
        x[torch.zeros(len(x), dtype=torch.bool, device=x.device)]
        x[[True, False] * (len(x) // 2)]
        x[torch.tensor([1, 0, 1], device="cpu").numpy()]
    """)


_VIEWS = {
    "regrouped": "{0}.view({0}.shape[-1], -1)",
    "halved": "{0}.reshape(2, -1)",
    "transposed": "{0}.transpose(0, -1)",
    "rows": "{0}[1:]",
    "columns": "{0}[..., 1:]",
    "stepped": "{0}[::2]",
    "chunk": "{0}.chunk(2)[1]",
    "batched": "{0}.unsqueeze(0)",
    "expanded": "{0}.expand(2, *{0}.shape)",
    "detached": "{0}.detach()",
}
_CONSUMERS = lines("""
    r @ q.mT
    q.mT @ r
    F.linear(q, r)
    r * q
    r.sum(-1)
    r.clone()
    r.double()
    torch.cat([r, r])
    q.clone().copy_(r)
""")


@check(params=(Param("view", _VIEWS),), level="optional")
def views_feed_every_consumer(subject: Subject, view: str) -> None:
    """A view is right on either side of a product, in arithmetic, and in a copy.

    Why: a second layout that only one kernel reads can be wrong in a view that reads well.
    Fix: rebuild all that you keep beside the data when you make a view, or drop it.
    """
    made = f"r = {view.format('x')}; q = {view.format('p')}"
    Twins(subject).expect(f"{made}; {consumer}" for consumer in _CONSUMERS)
