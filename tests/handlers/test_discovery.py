"""The shapes of tables that real libraries have."""

import functools

import pytest
import torch
from torch.nn import functional as F

from subclass_lab.bases import EncodedTensor
from subclass_lab.subject.handlers import handlers_of

aten = torch.ops.aten


def serve(*args):
    pass


def serve_another(*args):
    pass


MODULE_TABLE = {aten.cat.default: serve, aten.select.int: serve_another}
BY_PACKET = {aten.view: functools.partial(serve, aten.view)}
BY_NAME = {"aten::flip": serve, "mm.default": serve}
VIEWS = frozenset({aten.t.default, aten.alias.default})


def look_up(func):
    return BY_PACKET.get(func.overloadpacket)


class InAModule(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return MODULE_TABLE[func](*args)


class BehindAHelper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return look_up(func)(*args)


class ByName(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return BY_NAME[func.name()](*args)


class TablesByClass(torch.Tensor):
    tables = {}


class Child(TablesByClass):
    pass


class Sibling(TablesByClass):
    pass


TablesByClass.tables |= {
    TablesByClass: {aten.detach.default: serve},
    Child: {F.linear: serve, torch.Tensor.t: serve},
    Sibling: {aten.mm.default: serve},
}


class Chain(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.slice.Tensor or func in VIEWS:
            return aten.clone.default(*args)  # which it calls, and does not handle
        if func.overloadpacket in (torch.ops.aten.add, aten.mul):
            return None
        match func:
            case aten.neg.default:
                return None

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name = func.__name__
        if func == torch.Tensor.T.__get__ or name == "embedding":
            return torch.cat(args)
        return None


class Overriding(torch.Tensor):
    def __getitem__(self, key): ...

    def chunk(self, count): ...

    def __repr__(self): ...

    def dequantize(self): ...

    def of_its_own(self): ...


class Entry:
    def __init__(self, function):
        self.function = function


class InAList(torch.Tensor):
    table = [(aten.neg.default, serve), ((aten.abs.default, aten.t.default), Entry(serve_another))]

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return next(entry for key, entry in cls.table if key is func)(*args)


class ByMethodName(torch.Tensor):
    @staticmethod
    def on_flip(*args): ...

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return getattr(cls, "on_" + func.overloadpacket.__name__)(*args)

    @property
    def T(self): ...


class OnOurBase(EncodedTensor):
    pass


OnOurBase.implements(aten.mm.default, aten.embedding)(serve)


@pytest.mark.parametrize(
    ("cls", "names"),
    [
        (InAModule, "aten.cat.default aten.select.int"),
        (BehindAHelper, "aten.view"),
        (ByName, "aten.flip aten.mm.default"),
        (Child, "F.linear Tensor.t aten.detach.default"),
        (
            Chain,
            "F.embedding Tensor.T aten.add aten.alias.default aten.mul aten.neg.default "
            "aten.slice.Tensor aten.t.default torch.embedding",
        ),
        (Overriding, "Tensor.__getitem__ Tensor.chunk"),
        (InAList, "aten.abs.default aten.neg.default aten.t.default"),
        (ByMethodName, "Tensor.T aten.flip"),
        (OnOurBase, "aten.embedding aten.mm.default"),
        (torch.nn.Parameter, ""),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_handlers_are_found(cls, names):
    assert list(handlers_of(cls)) == names.split()


def test_a_handler_is_known_by_its_own_function():
    assert handlers_of(InAModule)["aten.select.int"].function is serve_another
    assert handlers_of(InAList)["aten.t.default"].function is serve_another
    assert handlers_of(BehindAHelper)["aten.view"].function is serve


def test_a_table_is_found_without_source():
    scope = {"torch": torch, "TABLE": MODULE_TABLE}
    source = "class T(torch.Tensor):\n @classmethod\n def __torch_dispatch__(c, f, t, a, k): return TABLE[f](*a)"
    exec(source, scope)
    assert list(handlers_of(scope["T"])) == ["aten.cat.default", "aten.select.int"]
