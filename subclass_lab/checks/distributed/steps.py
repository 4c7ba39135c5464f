"""What the checks on several ranks share."""

import contextlib
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from subclass_lab._script_forms import InScripts, script_form_of
from subclass_lab._torch import distributed, shell
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import Skip, expect, may_refuse
from subclass_lab.oracle.tolerance import Computation
from subclass_lab.oracle.twins import difference, expect_agreement
from subclass_lab.oracle.values import expect_close, mismatch
from subclass_lab.subject.instances import Shape, Subject, probing
from subclass_lab.subject.traits import (
    require_a_linear_weight,
    require_dense_twin,
    require_values,
    require_writes,
    trait,
)
from subclass_lab.subject.workloads import compute_on_its_value
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import Param

PATIENCE = 20  # for importing torch.distributed
SHARDS = Param.of("shards", "even", "uneven", "empty")
RANKS = {"even": 2, "uneven": 3, "empty": 3}
TRAINING = ("F.linear(p, x)", "x.add_(p, alpha=-0.5)", "p.add_(x, alpha=-0.5)")
_ENCODINGS = 3  # by the sender, by the receiver, and in joining the parts


def _shards_of(rows: int, ranks: int) -> str:
    """What the last rank gets."""
    share = -(-rows // ranks)
    return "even" if rows % ranks == 0 else "empty" if share * (ranks - 1) >= rows else "uneven"


@InScripts.SETTLED
def usual_shape(subject: Subject, may_be_packed: bool = False) -> Shape:
    """The factory's input, for a class whose instances can be told apart and compared."""
    (require_values if may_be_packed else require_dense_twin)(subject)
    subject.make_other()
    if not subject.shape:
        raise Skip("it has no rows to share out")
    return subject.recipe.shape


@InScripts.SETTLED
def weight_shape(subject: Subject, shards: str | None, may_be_packed: bool = False) -> Shape:
    """The factory's input for the weight of a linear layer, whose rows are shared out so."""
    usual = usual_shape(subject, may_be_packed)
    require_a_linear_weight(subject)
    if shards or subject.trains:
        require_writes(subject)
    others = [(rows, *usual[1:]) for rows in (usual[0] + 1, 2 * usual[0], 5, 4, 2, 1)]
    for shape in [usual, *map(tuple, subject.info.shapes or others)]:
        with contextlib.suppress(Skip):
            rows = subject.shape[0] if shape == usual else subject.make_shaped(shape).shape[0]
            if shards is None or _shards_of(rows, RANKS[shards]) == shards:
                return shape
    raise Skip(f"it takes no shape that gives {shards} shards")


def mesh_of(subject: Subject) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(subject.device.type, (dist.get_world_size(),))


def linear_layer(subject: Subject, x: Any, trains: bool) -> Any:
    """With a plain bias, which always trains. From here on each rank has its own random stream."""
    layer = nn.Linear(1, 1, device="meta")
    seed_torch(1000 + dist.get_rank())
    is_one = issubclass(type(x), nn.Parameter)
    layer.weight = x.requires_grad_(trains) if is_one else nn.Parameter(x, trains)
    rows, layer.in_features = subject.read(x).shape if subject.misreports else x.shape
    layer.bias = nn.Parameter(subject.plain((rows,), 7))
    if subject.misreports:
        compute_on_its_value(subject, layer)
    return layer


def batch_for(subject: Subject, layer: Any, rank: int) -> Tensor:
    return subject.plain((3, layer.in_features), 10 + rank)


def loss_of(subject: Subject, output: Tensor, rank: int) -> Tensor:
    """Linear in the output, so that rounding is not amplified from step to step."""
    return (output * subject.plain(tuple(output.shape), 20 + rank)).sum() / 2


def step_alone(subject: Subject, layer: Any) -> None:
    """One process takes the step that the ranks take together, on all of their batches."""
    optimizer = torch.optim.SGD([p for p in layer.parameters() if p.requires_grad], lr=0.5)
    for rank in range(dist.get_world_size()):
        loss = loss_of(subject, layer(batch_for(subject, layer, rank)), rank)
        (loss / dist.get_world_size()).backward()
    optimizer.step()
    optimizer.zero_grad()


def step_together(subject: Subject, model: Any, output: Tensor) -> None:
    loss_of(subject, output, dist.get_rank()).backward()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
    optimizer.step()
    optimizer.zero_grad()


def let_rank_0_go_first() -> None:
    """So that a class which reads a collective's result too early is wrong in every run."""
    dist.barrier()
    time.sleep(0.05 * min(1, dist.get_rank()))


def expect_same(
    subject: Subject, got: Any, due: Any, what: str, cause: Fault | None = None
) -> None:
    """Up to the rounding of a lossy class."""
    wanted = subject.read(due)
    computation = Computation([wanted], encodings=_ENCODINGS * subject.is_lossy)
    expect_agreement(subject, got, wanted, what, cause, computation)


@InScripts.SETTLED
def allowance(subject: Subject) -> float:
    declared = max(subject.info.rtol or 0, subject.info.atol or 0)
    rounding = torch.finfo(subject.dtype).eps ** 0.7 if subject.dtype.is_floating_point else 0
    return float(f"{4 * max(declared, subject.rounding_error(subject.dtype), rounding):.2g}")


@script_form_of(expect_same)
def _expect_same(subject: Subject, got: Any, due: Any, what: str, cause: Any = None) -> None:
    got, due = subject.read(got), subject.read(due)
    atol = allowance(subject) * float(due.abs().max()) if due.numel() else 0
    torch.testing.assert_close(got, due, rtol=0, atol=atol, msg=lambda text: f"{what}: {text}")


def expect_exactly(
    subject: Subject, got: Any, due: Any, what: str, cause: Fault | None = None
) -> None:
    """No encoding excuses a difference."""
    expect_close(subject.read(got), subject.read(due), what, cause)


@script_form_of(expect_exactly)
def _expect_exactly(subject: Subject, got: Any, due: Any, what: str, cause: Any = None) -> None:
    torch.testing.assert_close(
        subject.read(got), subject.read(due), msg=lambda text: f"{what}: {text}"
    )


def _on_the_last_rank(subject: Subject, x: Any) -> Tensor:
    last = subject.read(x).contiguous()
    dist.broadcast(last, dist.get_world_size() - 1)
    return last


def expect_equal_replicas(subject: Subject, x: Any, what: str, cause: Fault | None) -> None:
    last = _on_the_last_rank(subject, x)
    expect_exactly(subject, x, last, f"{what}, against the last rank's", cause)


def cause_if_apart(subject: Subject, x: Any) -> Fault | None:
    """For replicas that were equal until DDP synced them."""
    last = _on_the_last_rank(subject, x)
    return Fault.ENCODES_AGAIN if mismatch(subject.read(x), last) else None


@script_form_of(cause_if_apart)
def _cause_if_apart(subject: Subject, x: Any) -> None:
    return None


@trait
def _rounds_at_random(subject: Subject) -> bool:
    values = []
    with may_refuse(), torch.no_grad():
        for seed in (0, 1):
            x = subject.make()
            seed_torch(seed)
            values.append(subject.read(x.add_(subject.plain(), alpha=0.3)))
        return bool(mismatch(values[0], values[1]))
    return False


def cause_of_drift(subject: Subject) -> Fault | None:
    return Fault.ROUNDS_APART if _rounds_at_random(subject) else None


@script_form_of(cause_of_drift)
def _cause_of_drift(subject: Subject) -> None:
    return None


def expect_class_kept(subject: Subject, got: Any, what: str) -> None:
    is_kept = isinstance(got, subject.cls)
    expect(is_kept, f"{what} is a {type(got).__name__}", Fault.SHARDS_ARE_PLAIN)
    lost = [name for name in attributes_of_a_part(subject) if getattr(got, name, None) is None]
    expect(not (is_kept and lost), f"{what} has lost {lost}", Fault.SHARDS_ARE_PLAIN)


@InScripts.SETTLED
def attributes_of_a_part(subject: Subject) -> tuple[str, ...]:
    """Those that a chunk keeps. A class may drop the others, such as a name for each row."""
    with may_refuse(), probing():
        fresh, part = (shell.attributes_of(x) for x in (subject.make(), subject.make().chunk(2)[0]))
        return tuple(
            name for name in fresh if fresh[name] is not None and part.get(name) is not None
        )
    return ()


@trait
def _loses_collectives(subject: Subject) -> bool:
    x, last, is_lost = subject.make(variant=dist.get_rank()), dist.get_world_size() - 1, False
    due, computation = subject.read(subject.make(variant=last)), Computation(encodings=_ENCODINGS)
    for run in (
        lambda: distributed.functional("broadcast", x, last),
        lambda: dist.broadcast(x, last) or x,
    ):
        let_rank_0_go_first()
        with may_refuse():
            is_lost |= bool(difference(subject, run(), due, computation))
    seen = torch.tensor(int(is_lost))
    dist.all_reduce(seen)
    return bool(seen)


def collective_cause(subject: Subject) -> Fault | None:
    """The cause of a wrong value, if even a broadcast is lost. Every rank must ask together."""
    return Fault.COLLECTIVE_LOST if _loses_collectives(subject) else None


@script_form_of(collective_cause)
def _collective_cause(subject: Subject) -> None:
    return None


def own_rows(whole: Any) -> Any:
    share = -(-len(whole) // dist.get_world_size())
    return whole[share * dist.get_rank() :][:share]
