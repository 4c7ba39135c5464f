"""How a script builds and reads the subject, and the plain tensors that go with it."""

import ast
import contextlib
import functools
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, opinfo, shell, simulated
from subclass_lab.cell.signals import Violation
from subclass_lab.info import weight_after
from subclass_lab.repro.endings import parts_of
from subclass_lab.repro.recording import Recording, Unspellable
from subclass_lab.repro.sources import Value, home_of, is_copied_class, is_ours, without_annotations
from subclass_lab.subject import inference, options
from subclass_lab.subject.instances import Recipe, Subject
from subclass_lab.subject.invariants import VALIDATE, is_met
from subclass_lab.subject.specimen import Specimen

_SHORT_LITERAL = 32
_RANDOM_VALUES = """
def values(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)
"""
_READ = """
@torch.no_grad()
def read(tensor):
    return ({}).detach().clone()
"""
_READ_BY_COPYING = """
@torch.no_grad()
def read(tensor):
    plain = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    plain.copy_(tensor)
    return plain
"""
_READERS = {
    inference.OWN_STORAGE: "tensor.as_subclass(torch.Tensor)",
    inference.ADDITION: "torch.zeros(tensor.shape, dtype=tensor.dtype) + tensor",
}


class Origin(NamedTuple):
    """An ``ImportCode``, and what cannot be imported: whoever runs the script must supply that."""

    binds: str
    statement: str
    expression: str
    given: dict[str, Any]


def _is_reached_by_no_name(function: Any) -> bool:
    """A local function of the lab's own, such as a control's factory, is copied instead."""
    return "<" in getattr(function, "__name__" if is_ours(function) else "__qualname__", "<")


class SubjectCode:
    """With ``exact`` off, floats are drawn at random, which is shorter and usually fails alike."""

    def __init__(self, recording: Recording, subject: Subject, origin: Origin, exact: bool) -> None:
        self._recording, self._subject = recording, subject
        self._origin, self._exact = origin, exact
        self._seeds: dict[int, int] = {}
        recording.namespace.update(origin.given)
        recording.spell_other = self._spell_other
        if is_copied_class(subject.cls):  # a control: the script defines a copy of the class
            recording.namespace[recording.spell(Value(subject.cls))] = subject.cls
        recording.define("values", _RANDOM_VALUES)
        recording.define("read", self._reader())
        if subject.invariant:
            is_declared = subject.info.invariant
            asked = f"{self.field('invariant')}(x)" if is_declared else f"x.{VALIDATE}()"
            recording.define("is_met", without_annotations(is_met))
            recording.define("invariant", f"def invariant(x):\n    return is_met({asked}, x)")
        if simulated.is_registered():
            recording.define("simulated_device", "from subclass_lab import simulated_device")
            recording.add("simulated_device()", role="action")
        if torch.cuda.is_initialized():
            recording.add("setattr(torch.backends.cudnn, 'allow_tf32', False)", role="action")
        if subject.info.setup:
            recording.add(f"{self.field('setup')}()", role="action")

    def field(self, name: str) -> str:
        """The function itself if it has a name, and otherwise by way of the user's info."""
        function = getattr(self._subject.info, name)
        if name == "from_dense" and self._subject.info.convert:
            self._recording.define("weight_after", without_annotations(weight_after))
            call = f"weight_after({self.field('convert')}, dense, **options)"
            return self._recording.define(
                "build", f"def build(dense, **options):\n    return {call}"
            )
        if isinstance(function, inference.ZerosThenCopy):
            body = self._recording.spell(Value(function.cls)) + inference.ZEROS_THEN_COPY
            return self._recording.define("build", f"def build(dense):\n    return {body}")
        with contextlib.suppress(Unspellable):
            return self._recording.spell(Value(function))
        return self._through_the_info(name)

    def factory_call(self, recipe: Recipe, argument: str) -> str:
        """With those of its options that the factory does not have as defaults."""
        name = "from_dense" if recipe.info.from_dense else "create_fn"
        defaults, words = options.defaults_of(getattr(recipe.info, name)), [argument]
        for key, value in recipe.keywords.items():
            if key not in defaults or not options.is_same(value, defaults[key]):
                words.append(f"{key}={self._option(recipe, key, value)}")
        return f"{self.field(name)}({', '.join(words)})"

    def _option(self, recipe: Recipe, key: str, value: Any) -> str:
        with contextlib.suppress(Unspellable):
            if not dispatch.tensors_in(value):
                return self._recording.spell(Value(value))
        values = (recipe.info.options or {})[key]
        position = next(n for n, other in enumerate(values) if other is value)
        return f"{self._given()}.options[{key!r}][{position}]"

    def _through_the_info(self, name: str) -> str:
        expression = self._given()
        is_info = hasattr(eval(expression, self._recording.namespace), "create_fn")
        return f"{expression}.{name}" if is_info else expression

    def _given(self) -> str:
        self._recording.define(self._origin.binds, self._origin.statement)
        return self._origin.expression

    def _reader(self) -> str:
        subject = self._subject
        if subject.cls is Tensor or not subject.has_values:
            return _READ.format("tensor")
        if (name := subject.reader_name) == inference.COPYING:
            return _READ_BY_COPYING
        if name.startswith(inference.INNER):
            path = name.removeprefix(inference.INNER)
            decoded = parts_of(subject.make())[path].reach.replace("@@", "tensor")
        elif name:
            decoded = _READERS.get(name, f"tensor{name}")
        else:
            decoded = f"{self.field('to_dense')}(tensor)"
        try:
            is_instance = f"isinstance(tensor, {self._recording.spell(Value(subject.cls))})"
        except Unspellable:
            is_instance = "type(tensor) not in (torch.Tensor, torch.nn.Parameter)"
        return _READ.format(f"{decoded} if {is_instance} else tensor")

    def read(self, tensor: Value) -> Value:
        subject, held = self._subject, tensor.held
        code = self._recording.spell(tensor)
        if type(held) in (Tensor, torch.nn.Parameter) and held.layout is not torch.strided:
            code += ".to_dense()"
        try:
            return self._recording.run(f"read({code})", lambda: subject.read(held))
        except Violation as error:  # of its invariant
            ending = self._recording.ending(error.evidence, f"assert invariant({code})")
            self._recording.endings.append(ending)
            raise

    def values(self, shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> Value:
        is_simple = dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)
        if self._exact or not is_simple:
            dense = inference.dense_values(shape, dtype, seed)
            if dense.numel() <= _SHORT_LITERAL:
                return self._literal(dense.to(self._subject.device))
            code = f"{self._recording.quote(inference.dense_values)}({shape}, {dtype}, {seed})"
        else:
            code = self._random(shape, dtype, self._seeds.setdefault(seed, len(self._seeds)))
        code += self.moved(self._subject.device)
        return self._recording.add(code, eval(code, self._recording.namespace))

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> str:
        options = [f"seed={seed}"] * bool(seed) + [f"dtype={dtype}"] * (dtype is not torch.float32)
        return f"values({', '.join([*map(str, shape), *options])})"

    def moved(self, device: torch.device) -> str:
        return "" if device.type == "cpu" else f".to({str(device)!r})"

    def _literal(self, tensor: Tensor) -> Value:
        plain = shell.plain_alias(tensor)
        is_long = plain.is_floating_point() and plain.numel() > 6 and plain.dtype.itemsize > 1
        if is_long and not self._exact:
            seed = self._seeds.setdefault(id(tensor), len(self._seeds))
            code = self._random(tuple(plain.shape), plain.dtype, seed)
        elif not plain.numel():
            code = f"torch.empty({tuple(plain.shape)}, dtype={plain.dtype})"
        else:
            is_default = plain.dtype in (torch.float32, torch.int64, torch.bool)
            numbers = _rounded(plain.tolist(), 17 if plain.dtype is torch.float64 else 9)
            code = f"torch.tensor({self._recording.spell(Value(numbers))}"
            code += ")" if is_default else f", dtype={plain.dtype})"
        return self._recording.add(code + self.moved(plain.device), tensor)

    def build(self, recipe: Recipe, dense: Value) -> Value:
        recording = self._recording
        if recipe.info.from_dense:
            if dense.held is None:
                dense = self.values(recipe.shape, recipe.dtype, recipe.seed)
            code = self.factory_call(recipe, recording.spell(dense))
        else:
            recording.add(f"torch.manual_seed({recipe.seed})", role="seed")
            code = self.factory_call(recipe, str(recipe.shape))
        instance = recording.run(code, lambda: recipe.call_factory(dense.held))
        recording.script.steps[-1].draws = not recipe.info.from_dense
        recording.hint(instance, "x", 50)
        recording.script.pinned.add(instance.code or "")
        held = instance.held
        if isinstance(held, Tensor) and held.is_leaf and held.requires_grad:
            shell.set_raw_property(held, "requires_grad", False)
            recording.add(f"{instance.code}.requires_grad_(False)", role="action")
        return instance

    def _spell_other(self, obj: Any) -> str | None:
        if type(obj) is Tensor and obj.layout is torch.strided and not obj.is_meta:
            return self._literal(obj).code
        if type(obj) is MethodType and obj.__func__ is Subject.read:
            return "read"
        if isinstance(obj, functools.partial) and obj.func is self._subject.info.from_dense:
            return f"(lambda dense: {self.factory_call(self._subject.recipe, 'dense')})"
        if type(obj) is MethodType and isinstance(obj.__self__, Specimen):
            return f"{self._given()}.{obj.__name__}"
        if self._subject.info.convert and obj is self._subject.info.from_dense:
            return self.field("from_dense")
        for field in ("use", "from_dense", "convert", "save", "load", "quantization_config"):
            if obj is getattr(self._subject.info, field) and _is_reached_by_no_name(obj):
                return self._through_the_info(field)
        if callable(obj) and home_of(obj).startswith("torch.testing._internal"):
            return self._from_op_db(obj)
        if type(obj).__name__ == "OpOverload":
            return f"torch.ops.{obj}"
        return None

    def _from_op_db(self, function: Any) -> str | None:
        """An OpInfo's own lambda, which has no name to import."""
        if "<" not in getattr(function, "__qualname__", ""):
            return None
        for op in opinfo.operators().values():
            for field in ("op", "method_variant", "inplace_variant", "operator_variant"):
                if getattr(op, field) is function:
                    self._recording.define("op_db", f"from {opinfo.HOME} import op_db")
                    is_it = f"(op.name, op.variant_test_name) == {op.name, op.variant_test_name}"
                    code = f"next(op for op in op_db if {is_it}).{field}"
                    value = self._recording.add(ast.unparse(ast.parse(code)), function)
                    self._recording.hint(value, "operation", 0)
                    return value.code
        return None


def _rounded(numbers: Any, digits: int) -> Any:
    if isinstance(numbers, list):
        return [_rounded(number, digits) for number in numbers]
    return float(f"{numbers:.{digits}g}") if isinstance(numbers, float) else numbers
