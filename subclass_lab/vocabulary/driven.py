"""A call that the ``handlers`` area has made up, as source code. Plain data, with no torch."""

from typing import NamedTuple

from subclass_lab.vocabulary.causes import Cause


class Member(NamedTuple):
    """How to get an instance of the pool.

    Attributes:
        configuration: its position among the subject's.
        steps: expressions in ``{x}``, each applied to the result of the one before.
        dtype: of the factory's input, unless that is the usual one.
    """

    configuration: int
    shape: tuple[int, ...]
    variant: int = 0
    steps: tuple[str, ...] = ()
    dtype: str = ""


class Law(NamedTuple):
    """What must hold of a call with no dense twin. ``body`` raises if it does not.

    Attributes:
        cause: joins the methods that break it into one finding.
        may_refuse: whether the class may raise on purpose.
        is_rare: few programs make such a call.
    """

    claim: str
    body: str
    cause: Cause | None = None
    may_refuse: bool = False
    is_rare: bool = False


class DrivenCall(NamedTuple):
    """Attributes:
    template: an expression with ``{name}`` for each operand.
    operands: an instance, or the expression of a plain tensor. The first instance leads.
    condition: the context that the call runs in, as an expression.
    is_all_inference: the operands are made under ``inference_mode`` too.
    handler: the name of what it calls.
    operator: the custom operator that fails opcheck in this call.
    is_its_own: it is of a method that no plain tensor has, and is held to its ``law``.
    shows_in: for a call that goes wrong, each configuration in which it does.
    """

    template: str
    operands: tuple[tuple[str, Member | str], ...]
    condition: str = ""
    is_all_inference: bool = False
    handler: str = ""
    operator: str = ""
    is_its_own: bool = False
    law: Law | None = None
    shows_in: tuple[int, ...] = ()

    @property
    def code(self) -> str:
        return self.template.format(**{name: name for name, _ in self.operands})

    @property
    def members(self) -> list[Member]:
        return [one for _, one in self.operands if isinstance(one, Member)]

    @property
    def configuration(self) -> int:
        return self.members[0].configuration

    def in_configuration(self, number: int) -> "DrivenCall":
        """A partner of another configuration stays as it is."""

        def moved(one: Member | str) -> Member | str:
            if isinstance(one, Member) and one.configuration == self.configuration:
                return one._replace(configuration=number)
            return one

        return self._replace(operands=tuple((name, moved(one)) for name, one in self.operands))
