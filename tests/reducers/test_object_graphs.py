"""What stock torch handles still works, and a class's own overrides are honoured."""

import copy
import copyreg
import dataclasses
import io
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import reduction

import pytest
import torch
from torch import nn

from specimens import (
    DEEP,
    TRANSPORTS,
    Dense,
    Locked,
    Mixed,
    MixedDense,
    Shell,
    Weight,
    instance,
    saved,
)
from subclass_lab import reducers, snapshot
from subclass_lab._torch import shell
from subclass_lab.reducers._pickling import share_through_tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIZES = {"dispatch_sizes_strides_policy": "sizes"}
EYE = torch.eye(4)


def assert_same(first, second):
    assert snapshot.diff(snapshot.take(first), snapshot.take(second)) == []


def test_importing_the_layer_pulls_in_torch_alone():
    code = (
        "import sys, torch; before = set(sys.modules); import subclass_lab.reducers\n"
        "new = {m for m in set(sys.modules) - before if m.split('.')[0] not in sys.stdlib_module_names}\n"
        "print(sorted(m for m in new if not m.startswith(('torch', 'subclass_lab.reducers', 'subclass_lab._torch'))))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    plain_data = [
        f"subclass_lab.{name}"
        for name in (
            "_script_forms",
            "user_files",
            "user_files.atomic",
        )
    ]
    assert done.stdout == f"{['subclass_lab', *plain_data]}\n"


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_stock_reducers_are_never_called_for_strided_tensors(transport, monkeypatch):
    for cls in (torch.Tensor, nn.Parameter):
        for name in ("__reduce_ex__", "__deepcopy__"):
            method = getattr(cls, name)
            monkeypatch.setattr(method, "__code__", (lambda self, argument: 1 / 0).__code__)
    for tensor in (
        EYE.clone(),
        nn.Parameter(EYE.clone()),
        Shell(EYE.clone()),
        instance(Dense, EYE.clone()),
    ):
        assert_same(tensor, TRANSPORTS[transport](tensor))


COMPOUND = {
    "coo": EYE.to_sparse,
    "csr": EYE.to_sparse_csr,
    "bsc": lambda: EYE.to_sparse_bsc((2, 2)),
    "coo_leaf": lambda: EYE.to_sparse().requires_grad_(),
    "coo_parameter": lambda: nn.Parameter(EYE.to_sparse()),
    "coo_subclass": lambda: instance(Weight, EYE.to_sparse(), True),
    "nested": lambda: torch.nested.nested_tensor([EYE[0], EYE[1, :2]]),
    "quantized": lambda: torch.quantize_per_tensor(EYE, 0.1, 0, torch.qint8),
    "per_channel": lambda: torch.quantize_per_channel(
        EYE, torch.ones(4) / 8, torch.zeros(4).long(), 0, torch.quint8
    ),
}


@pytest.mark.parametrize("transport", [name for name in TRANSPORTS if name != "legacy"])
@pytest.mark.parametrize("kind", COMPOUND)
def test_compound_layouts(kind, transport):
    if kind in ("quantized", "per_channel") and not hasattr(torch, "quantize_per_tensor"):
        pytest.skip("this torch has no quantized tensors")
    tensor = COMPOUND[kind]()
    tensor.tag = "kept"
    assert_same(tensor, TRANSPORTS[transport](tensor))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_jagged_and_lazy_tensors(transport):
    jagged = torch.nested.nested_tensor_from_jagged(EYE.clone(), torch.tensor([0, 1, 4]))
    assert torch.equal(TRANSPORTS[transport](jagged).values(), EYE)
    lazy = TRANSPORTS[transport](nn.LazyBatchNorm1d())
    assert lazy(EYE).shape == (4, 4)


@dataclasses.dataclass
class Run:
    model: nn.Module
    optimizer: torch.optim.Optimizer


@pytest.mark.parametrize("transport", DEEP)
def test_a_model_and_its_optimizer_go_on_training(transport):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[0].weight = model[2].weight = nn.Parameter(Shell(torch.randn(4, 4)))
    run = Run(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))

    def step(run):
        run.optimizer.zero_grad()
        run.model(EYE).square().sum().backward()
        run.optimizer.step()

    step(run)
    twin = DEEP[transport](reducers.deepcopy(run) if transport == "forking" else run)
    assert (
        twin.model[0].weight is twin.model[2].weight is twin.optimizer.param_groups[0]["params"][0]
    )
    step(run)
    step(twin)
    assert torch.equal(twin.model[0].weight.held, model[0].weight.held)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_getstate_and_setstate_are_honoured(transport):
    tensor = Locked(EYE.clone(), **SIZES)
    tensor.lock = threading.Lock()
    tensor.size()
    assert TRANSPORTS[transport](tensor).lock is not tensor.lock


class CopiesItsState(Dense):
    def __getstate__(self):
        return copy.deepcopy(vars(self))

    def new_empty(self, size):
        return super().new_empty(size).as_subclass(type(self))


def test_deepcopy_keeps_a_cycle_that_getstate_would_copy_by_itself():
    owner = [instance(CopiesItsState, EYE)]
    owner[0].owner = owner
    twin = reducers.deepcopy(owner)
    assert twin[0].owner is twin


class Opinionated(Dense):
    def __reduce_ex__(self, protocol):
        return str, ("reduced",)

    def __deepcopy__(self, memo):
        return "deep"

    def __copy__(self):
        return "shallow"


def test_own_methods_are_honoured():
    tensor = instance(Opinionated, EYE)
    results = {name: transport(tensor) for name, transport in TRANSPORTS.items()}
    assert results == {
        **dict.fromkeys(TRANSPORTS, "reduced"),
        "deepcopy": "deep",
        "copy": "shallow",
    }


def test_registered_reducers_are_honoured(monkeypatch):
    tensor = instance(Dense, EYE)
    monkeypatch.setitem(reduction.ForkingPickler._extra_reducers, Dense, lambda _: (str, ("fork",)))
    assert (DEEP["forking"](tensor), type(DEEP["pickle"](tensor))) == ("fork", Dense)
    monkeypatch.setitem(copyreg.dispatch_table, Dense, lambda _: (str, ("copyreg",)))
    assert DEEP["pickle"](tensor) == DEEP["save"](tensor) == reducers.copy(tensor) == "copyreg"


class Caching(Shell):
    def _clear_non_serializable_cached_data(self):
        vars(self).pop("handle", None)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_cache_clearing_hook_runs_without_changing_the_source(transport):
    tensor = Caching(EYE.clone())
    tensor.handle = threading.Lock()
    assert not hasattr(TRANSPORTS[transport](tensor), "handle")
    assert hasattr(tensor, "handle")


def test_deepcopy_copies_only_what_is_asked_for():
    class Sharing:
        def __deepcopy__(self, memo):
            return self

    owner = Sharing()
    owner.activation = nn.Parameter(EYE) * 2  # a non-leaf, which would raise
    assert reducers.deepcopy([owner])[0] is owner
    with pytest.raises(RuntimeError, match="graph leaves"):
        reducers.deepcopy(owner.activation)


def test_deepcopy_shares_its_memo_with_stock_code():
    base, kept, memo = torch.zeros(4), torch.zeros(1), {}
    memo[id(kept)] = kept
    first, same = reducers.deepcopy([base[:2], kept], memo)
    second = copy.deepcopy(base, memo)
    first.fill_(1)
    assert (second.tolist(), same is kept) == ([1, 1, 0, 0], True)


def test_deepcopy_keeps_the_grad_and_pickle_does_not():
    weight = nn.Parameter(EYE.clone())
    weight.square().sum().backward(create_graph=True)
    assert torch.equal(reducers.deepcopy(weight).grad, 2 * EYE)
    assert DEEP["pickle"](weight).grad is None


def test_threads_can_copy_one_tensor():
    tensor = Shell(EYE.clone(), **SIZES)

    def work(transport):
        torch.kron(tensor, tensor), tensor.size()
        return shell.shell_of(TRANSPORTS[transport](tensor)).flags

    with ThreadPoolExecutor(4) as pool:
        flags = list(pool.map(work, ["pickle", "save", "copy", "deepcopy"] * 100))
    assert flags == [SIZES] * 400


STOCK = {
    "pickle": lambda obj: pickle.loads(pickle.dumps(obj)),
    "save": lambda obj: torch.load(saved(obj, torch.save), weights_only=False),
    "forking": lambda obj: pickle.loads(reduction.ForkingPickler.dumps(obj)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("transport", STOCK)
def test_the_mixin_brings_the_layer_to_stock_functions(transport):
    for tensor in (Mixed(EYE.clone()[1:], **SIZES), instance(MixedDense, EYE.clone(), True)):
        torch.kron(tensor, tensor)
        assert_same(tensor, STOCK[transport](tensor))
        tensor.me = [tensor]
        twin = STOCK[transport](tensor)
        assert twin.me[0] is (tensor if transport == "copy" else twin)


def test_the_mixin_refuses_a_place_where_it_would_do_nothing():
    with pytest.raises(TypeError, match="put it first"):
        type("Late", (torch.Tensor, reducers.ReducibleMixin), {})


def test_out_of_band_memory_is_neither_copied_nor_pinned_down():
    tensor, buffers = torch.zeros(4096), []
    data = reducers.dumps(Shell(tensor), 5, buffer_callback=buffers.append)
    assert len(data) < 1000
    assert reducers.loads(data, buffers=buffers).held.data_ptr() == tensor.data_ptr()
    assert tensor.untyped_storage().resizable()
    assert DEEP["pickle5"](tensor).untyped_storage().resizable()


def test_large_storages():
    tensor = torch.arange(2**21 + 3, dtype=torch.int32)
    assert torch.equal(reducers.deepcopy(tensor), tensor)
    assert torch.equal(DEEP["pickle"](tensor), tensor)


def test_a_pickler_can_be_used_again():
    stream, tensor = io.BytesIO(), Shell(EYE.clone())
    pickler = reducers.Pickler(stream)
    pickler.dump(tensor)
    pickler.clear_memo()
    tensor.held.mul_(2)
    pickler.dump(tensor)
    stream.seek(0)
    assert [pickle.load(stream).held.sum() for _ in range(2)] == [4, 8]


def test_a_storage_can_travel_inside_a_tensor_as_cuda_needs():
    storage = torch.ones(4).untyped_storage()
    rebuild, args = pickle.loads(reducers.ForkingPickler.dumps(share_through_tensor(storage)))
    assert rebuild(*args).data_ptr() == storage.data_ptr()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("transport", [name for name in TRANSPORTS if name != "forking"])
def test_cuda(transport):
    tensor = Shell(EYE.cuda()[1:], **SIZES)
    assert_same(tensor, TRANSPORTS[transport](tensor))
