"""A call from a handler's signature, and one choice for each of its slots."""

import keyword
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from subclass_lab._torch.schemas import Argument, Signature, named, trusts_its_arguments
from subclass_lab.driving import choices, products
from subclass_lab.driving.choices import Choices, Scene, Shape
from subclass_lab.oracle.operators import traits_by_name
from subclass_lab.vocabulary.driven import DrivenCall, Member
from subclass_lab.vocabulary.symbols import SYMBOLS

Picks = Mapping[str, str]  # a label for each slot. The usual one stands in for what is missing.
Slots = dict[str, list[str]]

CONFIGURATION, FORM = "configuration", "form"
_LEFT_OUT, _INSTANCE = "left out", "instance"
_POSITIONS, _MASKS = ("index", "indices"), ("mask", "condition")
_INDEXED = (16, 12)  # by an instance, whose whole numbers are small


class Form(NamedTuple):
    """A way to get an instance in any configuration, and the shape that it gives."""

    member: Member
    shape: Shape
    dtype: str
    is_a_state: bool = False  # that the class's own methods or its library make


class DoesNotFit(Exception):
    """These choices make no call."""


class Composer:
    """For one call. ``slots`` has every choice that came up on the way."""

    def __init__(
        self, picks: Picks, forms: Sequence[Form], configurations: int, device: str
    ) -> None:
        self._picks, self._forms, self._device = picks, forms, device
        self._configurations = configurations
        self._operands: dict[str, Member | str] = {}
        self.slots: Slots = {}

    def _pick(self, slot: str, labels: Sequence[object]) -> int:
        listed = self.slots[slot] = list(map(str, labels))
        if not listed:
            raise DoesNotFit
        return listed.index(self._picks[slot]) if self._picks.get(slot) in listed else 0

    def _choose(self, slot: str, found: Choices) -> str:
        return list(found.values())[self._pick(slot, list(found))]

    def call(self, signatures: Sequence[Signature], leaders: int) -> DrivenCall:
        """Of the configurations, only the first ``leaders`` are tried as the first instance."""
        signature = signatures[self._pick("overload", range(len(signatures)))]
        form = self._forms[self._pick(FORM, range(len(self._forms)))]
        self._lead = form.member._replace(configuration=self._pick(CONFIGURATION, range(leaders)))
        self._scene = Scene(form.shape, form.dtype, self._device, not form.member.steps)
        if trusts_its_arguments(signature) and not products.is_a_product(signature.family):
            raise DoesNotFit
        self._signature, self._shapes = signature, list[Shape]()
        self._tensors = [one for one in signature.arguments if "Tensor" in one.kind]
        self._place = self._choose_place()
        values = self._values()
        template = _spelled(signature, values, self._is_by_keyword(values))
        operands = sorted(self._operands.items(), key=lambda pair: pair[1] != self._lead)
        is_whole = signature.is_composite  # or autograd takes it apart before its handler sees it
        template += ".shape" if traits_by_name(signature.callee).is_unwritten else ""
        condition = "torch.inference_mode()" if is_whole else ""
        return DrivenCall(template, tuple(operands), condition, is_whole, signature.callee)

    def _choose_place(self) -> Argument:
        """A weight first: that is where most classes expect an instance."""
        is_whole = "int" in self._scene.dtype or "bool" in self._scene.dtype
        places = [one for one in self._tensors if is_whole or self._holds_data(one)]
        family, shape = self._signature.family, self._scene.shape
        if products.is_a_product(family):
            places = [p for p in places if products.layouts(family, self._tensors.index(p), shape)]
            factors = [one for one in places if one.default is None and not one.takes_none]
            places.sort(key=lambda one: [one] != factors[-1:])
        places.sort(key=lambda one: not self._holds_data(one))
        if self._signature.callee.startswith("Tensor.") and places and self._tensors[0] in places:
            places.sort(key=lambda one: one is not self._tensors[0])
        place = places[self._pick("place", [one.name for one in places])]
        if products.is_a_product(family):
            position = self._tensors.index(place)
            layouts = products.layouts(family, position, shape)
            layout = layouts[self._pick("layout", layouts)]
            batch = [*products.BATCHES.values()][self._pick("batch", [*products.BATCHES])]
            self._shapes = products.shapes_in(layout, position, shape, batch)
        elif self._is_positions(place):
            self._scene = self._scene._replace(shape=_INDEXED, dtype="torch.float32")
        return place

    def _is_positions(self, argument: Argument) -> bool:
        is_looked_up = self._signature.family.startswith("embedding") and argument.name == "input"
        return argument.name in _POSITIONS or is_looked_up

    def _holds_data(self, argument: Argument) -> bool:
        return not self._is_positions(argument) and argument.name not in (*_MASKS, "offs")

    def _values(self) -> dict[Argument, str]:
        """The dimensions come first, since bounds follow from them."""
        arguments, values = self._signature.arguments, dict[Argument, str]()
        dimensions = list(filter(choices.is_a_dimension, arguments))
        for argument in dict.fromkeys([*dimensions, *arguments]):
            value = self._value_of(argument, is_second=argument in dimensions[1:])
            if value != _LEFT_OUT:
                values[argument] = value
            written = values.get(argument, argument.default) or ""
            if [argument] == dimensions[:1] and written.lstrip("-").isdigit():
                self._scene = self._scene._replace(dim=int(written))
        return {one: values[one] for one in arguments if one in values}

    def _value_of(self, argument: Argument, is_second: bool) -> str:
        if argument.kind == "List[Tensor]":
            return self._list(argument)
        if argument is self._place and argument.kind == "List[Optional[Tensor]]":
            x = self._operand(argument.name, self._lead)
            return self._choose(argument.name, {"rows": f"[{x}]", "columns": f"[None, {x}]"})
        if argument is self._place:
            return self._operand(argument.name, self._lead)
        if argument.kind == "Tensor":
            found = self._plain(argument)
        elif argument.kind == "List[Optional[Tensor]]":
            found = choices.of_index_list(self._scene)
        elif argument.name == "key":
            found = choices.of_key(self._scene)
        else:
            found = products.of_window(self._signature.family, argument.name, self._shapes)
            found = found or choices.of_setting(argument, self._scene, is_second)
        none = {"None": "None"} if argument.takes_none else {}
        left_out = {_LEFT_OUT: _LEFT_OUT} if argument.default is not None else {}
        # These are optional in name only.
        is_needed = argument.name in ("offs", "start", "end")
        found = found | left_out if is_needed else left_out | found
        value = self._choose(
            argument.name,
            found | (none if argument.default != "None" or not argument.is_keyword_only else {}),
        )
        if value == _INSTANCE:
            return self._operand(argument.name, self._partner(self._shape_of(argument)))
        is_named = argument.kind == "Tensor" and value.startswith("values(")
        return self._operand(argument.name, value) if is_named else value

    def _shape_of(self, argument: Argument) -> Shape | None:
        position = self._tensors.index(argument)
        if self._shapes:
            return self._shapes[position] if position < len(self._shapes) else None
        return self._scene.shape

    def _plain(self, argument: Argument) -> Choices:
        scene, position, shape = (
            self._scene,
            self._tensors.index(argument),
            self._shape_of(argument),
        )
        if shape is None:
            return {}
        if self._is_positions(argument):
            return choices.of_positions(scene, scene.length)
        if argument.name in _MASKS:
            return choices.of_mask(scene, shape)
        family = self._signature.family
        if self._shapes and (
            special := products.of_special(family, argument.name, scene, self._shapes, position)
        ):
            return special
        found = choices.of_operand(scene, shape, position + 1, may_broadcast=not self._shapes)
        if self._shapes:
            if argument.name == "bias":  # which torch takes in another dtype only by chance
                del found[choices.OTHER_DTYPE]
                found["usual"] += " * 8"  # or a narrow dtype's rounding would hide its loss
            return found | {_INSTANCE: _INSTANCE}
        picks_a_part = any(map(self._is_positions, self._tensors)) or family == "setitem"
        if picks_a_part:
            rows = list(shape)
            if -len(rows) <= scene.dim < len(rows):
                rows[scene.dim] = 3
            found["picked"] = scene.values(tuple(rows), position + 1)
            found = {"0-d": found["0-d"]} | found
        numbers = {"number": "2", "zero": "0", "negative": "-1.5", "NumPy's": "np.int64(2)"}
        found |= numbers if argument.name in ("other", "value", "exponent") else {}
        instance = {_INSTANCE: _INSTANCE}
        return found | instance if picks_a_part else instance | found

    def _partner(self, shape: Shape | None) -> Member:
        """Another instance: built alike from other values, unless the choices say otherwise."""
        lead, others = self._lead, range(self._configurations)
        number = self._pick("partner", ["alike", *others, "itself"]) - 1
        if number == len(others) and shape == self._scene.shape:
            return lead
        partner = lead._replace(
            variant=1, configuration=number if number in others else lead.configuration
        )
        if shape != self._scene.shape:
            return partner._replace(shape=shape or (), steps=())
        alike = [(n, one) for n, one in enumerate(self._forms) if one.shape == shape]
        chosen = self._pick("partner's form", ["alike", *(n for n, _ in alike)])
        if not chosen:
            return partner
        return alike[chosen - 1][1].member._replace(configuration=partner.configuration, variant=1)

    def _list(self, argument: Argument) -> str:
        shape = self._scene.shape
        if argument is not self._place:
            plain = self._scene.values(shape, self._tensors.index(argument) + 1)
            return f"[{self._operand(argument.name, plain)}]"
        if self._tensors[1:]:  # lists must then be equally long
            return f"[{self._operand(argument.name, self._lead)}]"
        empty = tuple(
            0 if n == self._scene.dim % len(shape) else size for n, size in enumerate(shape)
        )
        lists = ["xy", "x", "xp", "px", "xyx", "xxy", "xe"]
        words = []
        for letter in lists[self._pick(argument.name, lists)]:
            plain = self._scene.values(empty if letter == "e" else shape, 5)
            other = self._partner(shape) if letter == "y" else plain
            words.append(self._operand("plain", self._lead if letter == "x" else other))
        return f"[{', '.join(words)}]"

    def _operand(self, name: str, operand: Member | str) -> str:
        if isinstance(operand, Member):
            others = [one for one in self._operands.values() if isinstance(one, Member)]
            others = list(dict.fromkeys([self._lead, *others, operand]))
            name = "xyzuvw"[min(others.index(operand), 5)]
        elif name in ("self", "x", "y", "z", "values") or keyword.iskeyword(name):
            name = "plain"
        self._operands[name] = operand
        return f"{{{name}}}"

    def _is_by_keyword(self, values: dict[Argument, str]) -> bool:
        """An operator's handler gets its arguments in one form, however they were given."""
        is_open = any(one.default is not None and not one.is_keyword_only for one in values)
        is_a_function = not self._signature.callee.startswith(("aten.", "torch.ops."))
        return bool(is_open and is_a_function and self._pick("spelling", ["position", "keyword"]))


def _spelled(signature: Signature, values: dict[Argument, str], by_keyword: bool) -> str:
    words, skipped = list[str](), list[str]()
    for argument in signature.arguments:
        if argument not in values:
            skipped.append(argument.default or "None")
        elif argument.is_keyword_only or (by_keyword and argument.default is not None):
            words.append(f"{argument.name}={values[argument]}")
        else:
            words += [*skipped, values[argument]]
            skipped = []
    home, _, name = signature.callee.partition(".")
    if home != "Tensor":
        return f"{signature.callee}({', '.join(words)})"
    first, *rest = words
    if not first.startswith("{"):
        raise DoesNotFit
    if name in ("__getitem__", "__setitem__"):
        return " = ".join([f"{first}[{rest[0]}]", *rest[1:]])
    called = f"{first}.{name}" + f"({', '.join(rest)})" * callable(named(signature.callee))
    return spelled_as_an_operator(name, first, rest) or called


def spelled_as_an_operator(name: str, first: str, rest: Sequence[str]) -> str | None:
    bare = name[2:-2] if name.startswith("__") and len(rest) == 1 else ""
    if bare in SYMBOLS:
        return f"{first} {SYMBOLS[bare]} {rest[0]}"
    if symbol := SYMBOLS.get(bare[1:]):
        return f"{rest[0]} {symbol} {first}" if bare[0] == "r" else f"{first} {symbol}= {rest[0]}"
    return None
