"""Programs as plain data. A step is one line of torch code."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from subclass_lab.vocabulary.outcomes import Outcome

# Two instances and a plain tensor, all of one shape.
ROOTS = ("x", "y", "p")
COMPUTING = ("matmul", "indexing", "view", "cast", "in_place", "reduction", "pointwise")
MODES = ("no_grad", "inference_mode")

# In a template, {a} and {b} are variables of one shape, and {new} is a new one. A template without
# {new} changes {a}. The families that are likeliest to be the cause of a failure come first.
_TEMPLATES = {
    "round_trip": """
        {new} = copy.deepcopy({a})
        {new} = copy.copy({a})
        {new} = pickle.loads(pickle.dumps({a}))
        {new} = reloaded({a})
        {new} = reducers.deepcopy({a})
        {new} = reducers.copy({a})
        {new} = reducers.loads(reducers.dumps({a}))
    """,
    "state_dict": """
        {new} = holder(w={a}).state_dict()['w']
        holder(w={a}).load_state_dict(holder(w={b}).state_dict())
        holder(w={a}).load_state_dict(reloaded(holder(w={b}).state_dict()))
    """,
    "in_place_view": """
        {a}.t_()
        {a}.transpose_(0, -1)
        {a}.unsqueeze_(0)
        {a}.squeeze_()
    """,
    "backward": """
        {a}.sum().backward(retain_graph=True)
        ({a} * {b}).sum().backward(retain_graph=True)
        {a}.backward(torch.ones_like({a}), retain_graph=True)
        {a}.grad.zero_()
        {a}.grad = None
        {a}.detach().sub_({a}.grad, alpha=0.5)
    """,
    "requires_grad": """
        {a}.requires_grad_()
    """,
    "matmul": """
        {new} = {a} @ {b}.t()
        {new} = {a}.t() @ {b}
        {new} = F.linear({a}, {b})
        {new} = {a} @ {a}.new_ones({a}.shape[-1], 2)
        {new} = use({a})
    """,
    "indexing": """
        {new} = {a}[[0, 0, -1]]
        {new} = {a}[{b} > 0]
        {new} = {a}.flip(-1)
        {new} = torch.cat([{a}, {b}])
        {new} = torch.where({b} > 0, {a}, {b})
        {a}[0] = 0
        {a}[..., -1] = 2
        {a}[1:] = {b}[1:].clone()
        {a}[{b} > 0] = 1
        {a}[[0, -1]] *= 2
    """,
    "view": """
        {new} = {a}[1:]
        {new} = {a}[..., ::2]
        {new} = {a}[0]
        {new} = {a}.narrow(-1, 1, 2)
        {new} = {a}.t()
        {new} = {a}.view(-1)
        {new} = {a}.view_as({a})
        {new} = {a}.reshape(-1)
        {new} = {a}.unsqueeze(0)
        {new} = {a}.expand(2, *{a}.shape)
        {new} = {a}.diagonal()
        {new} = {a}.chunk(2)[1]
        {new} = {a}.detach()
        {new} = {a}.data
    """,
    "cast": """
        {new} = {a}.clone()
        {new} = {a}.contiguous()
        {new} = {a}.double()
        {new} = {a}.float()
        {new} = {a}.to(torch.bfloat16)
        {new} = {a}.long()
    """,
    "in_place": """
        {a}.mul_(2)
        {a}.add_({b})
        {a}.sub_({b}, alpha=2)
        {a}.mul_({b})
        {a}.copy_({b})
        {a} += {b}
        {a}.neg_()
        {a}.zero_()
        {a}.fill_(3)
        {a}.clamp_(min=0)
        torch.mul({b}, 2, out={a})
        torch._foreach_add_([{a}], [{b}])
    """,
    "reduction": """
        {new} = {a}.sum()
        {new} = {a}.sum(0)
        {new} = {a}.mean(-1, keepdim=True)
        {new} = {a}.cumsum(-1)
        {new} = {a}.logsumexp(-1)
        {new} = {a}.argmax(-1)
    """,
    "pointwise": """
        {new} = {a} * 2
        {new} = {a} + {b}
        {new} = {a} * {b}
        {new} = 1 - {a}
        {new} = -{a}
        {new} = {a}.sin()
        {new} = {a}.relu()
        {new} = {a}.abs()
    """,
}
FAMILIES = {name: text.strip().replace("  ", "").split("\n") for name, text in _TEMPLATES.items()}


class Step(NamedTuple):
    template: str
    a: str
    b: str
    new: str
    mode: str | None = None

    @property
    def family(self) -> str:
        return next(name for name, members in FAMILIES.items() if self.template in members)

    @property
    def operands(self) -> list[str]:
        return [self.a, self.b] if "{b}" in self.template and self.a != self.b else [self.a]

    @property
    def target(self) -> str | None:
        return self.new if "{new}" in self.template else None

    @property
    def code(self) -> str:
        line = self.template.format(a=self.a, b=self.b, new=self.new)
        return f"with torch.{self.mode}(): {line}" if self.mode else line


Program = tuple[Step, ...]
Failures = list[tuple[Program, Outcome]]


class Topic(enum.StrEnum):
    """What a program got wrong. It names the result, as in ``fuzz.values``."""

    VALUES = "values"
    GEOMETRY = "geometry"
    ALIASING = "aliasing"
    GRADIENTS = "gradients"
    STATE = "state"


class Tally(NamedTuple):
    """Steps on plain tensors alone do not count. ``operations`` are the steps that compute."""

    programs: int = 0
    steps: int = 0
    refused: int = 0
    operations: int = 0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))


def suspect(program: Sequence[Step]) -> str:
    """The part of a short program that names its failure."""
    present = {step.family for step in program} | {step.mode for step in program}
    return next(name for name in ("inference_mode", *FAMILIES) if name in present)
