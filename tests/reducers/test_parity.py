"""Whatever stock torch does right, the layer does too."""

import copy
import io
import pickle
import threading
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeCopyMode, FakeTensor, FakeTensorMode

from specimens import Dense, MixedDense, Shell, instance, saved
from subclass_lab import reducers
from subclass_lab.reducers import _graph, _memo, _mixin

BATCH = torch.linspace(-1, 1, 12).reshape(3, 4)


class Scaled(nn.Parameter):
    def __new__(cls, data, requires_grad=True):
        parameter = super().__new__(cls, data, requires_grad)
        parameter.guard = threading.Lock()
        return parameter

    def __getstate__(self):
        return {}


def loss_of(model):
    return model(BATCH.to(model[0].weight.dtype)).float().square().sum()


def widen(model, optimizer):
    for parameter in (model[-1].weight, model[-1].bias):
        parameter.data = torch.cat([parameter.data, parameter.data[:1]])


def cast_by_hand(model, optimizer):
    for tensor in (*model.parameters(), *model[1].buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.double()


def flatten(model, optimizer):
    """Torch crashes on a plain tensor whose ``.data`` was given a wrapper."""
    plain = [parameter for parameter in model.parameters() if not isinstance(parameter, Shell)]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(plain), plain)


def tie(model, optimizer):
    model[2].weight = model[0].weight


def subclass_a_bias(model, optimizer):
    model[0].bias = Scaled(model[0].bias.detach())


def wrap_a_weight(model, optimizer):
    model[2].weight = nn.Parameter(Shell(torch.eye(4, dtype=model[0].weight.dtype)))


def tag(name, value):
    return lambda model, optimizer: setattr(model[0].weight, name, value(model, optimizer))


EVENTS = {
    "backward": lambda m, o: loss_of(m).backward(),
    "create_graph": lambda m, o: loss_of(m).backward(create_graph=True),
    "step": lambda m, o: o.step(),
    "zero_grad": lambda m, o: o.zero_grad(set_to_none=False),
    "freeze": lambda m, o: m[0].requires_grad_(False),
    "write_from_a_graph": lambda m, o: m[0].bias.requires_grad_(False).mul_(m[2].bias),
    "eval": lambda m, o: m.eval(),
    "bfloat16": lambda m, o: m.bfloat16(),
    "hook": lambda m, o: m[0].weight.register_hook(torch.neg),
    "weight_norm": lambda m, o: nn.utils.parametrizations.weight_norm(m[3]),
    "grad_dtype": lambda m, o: setattr(m[3].bias, "grad_dtype", torch.float64),
    "view_of_itself": tag("cached", lambda m, o: m[0].weight.t()),
    "owner": tag("owner", lambda m, o: (m, o)),
    "lock": tag("handles", lambda m, o: [m[0].bias, threading.Lock()]),
    "master_copy": tag("master", lambda m, o: m[0].weight.detach().double()),
    **{f.__name__: f for f in (widen, cast_by_hand, flatten, tie, subclass_a_bias, wrap_a_weight)},
}
PAIRS = {
    "deepcopy": (copy.deepcopy, reducers.deepcopy),
    "pickle": (
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: reducers.loads(reducers.dumps(x)),
    ),
    "save": (
        lambda x: torch.load(saved(x, torch.save), weights_only=False),
        lambda x: reducers.load(saved(x), weights_only=False),
    ),
}


def facts(run):
    model, optimizer = run
    parameters = dict(model.named_parameters(remove_duplicate=False))
    position = {id(p): index for index, p in enumerate(parameters.values())}
    moments = [t for state in optimizer.state.values() for t in state.values()]
    values = [getattr(t, "held", t) for t in (*model.state_dict().values(), *moments)]
    return (
        [(t.dtype, t.tolist()) for t in values],
        [(n, p.requires_grad, p.is_leaf, position[id(p)]) for n, p in parameters.items()],
        [position.get(id(p)) for p in optimizer.param_groups[0]["params"]],
    )


def after_a_step(run):
    run[0].zero_grad()
    run[1].zero_grad()
    loss_of(run[0]).backward()
    run[1].step()
    return facts(run)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pair", PAIRS)
@settings(max_examples=80, derandomize=True, database=None, deadline=None)
@given(events=st.lists(st.sampled_from(sorted(EVENTS)), max_size=7))
def test_a_model_in_any_state_of_training(pair, events):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2))
    run = model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    stock, layer = PAIRS[pair]
    for name in ("backward", *events):
        try:
            EVENTS[name](*run)
        except Exception:
            continue  # torch refuses this one after the others
    try:
        theirs = stock(run)
    except Exception:
        return
    ours = layer(run)
    assert facts(ours) == facts(theirs)
    try:
        trained = after_a_step(theirs)
    except Exception:
        return
    assert after_a_step(ours) == trained


def test_a_gradient_that_no_longer_fits_is_left_out():
    layer = nn.Linear(4, 2)
    layer(BATCH).sum().backward()
    widen([layer], None)
    twin = reducers.deepcopy(layer)
    assert (twin.weight.shape, twin.weight.grad) == ((3, 4), None)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
def test_a_gradient_of_another_dtype_is_kept():
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    weight.grad_dtype = torch.float32
    weight.sum().backward()
    assert reducers.deepcopy(weight).grad.dtype is torch.float32


def test_an_attribute_that_cannot_be_copied_is_left_out_whole_and_named():
    first, second = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    first.handles = second.handles = [1, threading.Lock()]
    first.rate = 0.5
    with pytest.warns(UserWarning, match="lacks its attribute 'handles'"):
        twins = reducers.deepcopy([first, second])
    assert [vars(twin) for twin in twins] == [{"rate": 0.5}, {}]
    with pytest.raises(TypeError, match="lock"), warnings.catch_warnings(action="ignore"):
        reducers.deepcopy([first, first.handles])


def test_such_an_attribute_comes_from_the_constructor_if_that_sets_it():
    class Guarded(Scaled):
        def __getstate__(self):
            raise TypeError("it must not be pickled")

    weight = Guarded(torch.ones(2))
    assert reducers.deepcopy(weight).guard not in (None, weight.guard)


def test_a_parameter_class_with_no_name_is_stored_as_torch_stores_it():
    class Local(nn.Parameter):
        pass

    with pytest.warns(UserWarning, match="stored as a Parameter"):
        assert type(reducers.load(saved(Local(torch.ones(2))))) is nn.Parameter


def test_modes():
    layer, data = nn.Linear(2, 2), reducers.dumps(torch.ones(4, 3)[1:])
    with FakeCopyMode(FakeTensorMode()):
        twins = reducers.deepcopy([layer.weight, BATCH])
    assert [type(twin) for twin in twins] == [FakeTensor] * 2
    with FakeTensorMode():
        fake = reducers.loads(data)
    assert (type(fake), fake.shape, fake.storage_offset()) == (FakeTensor, (3, 3), 3)
    layer.weight.rate = 0.5
    with torch.device("meta"):
        twin = reducers.deepcopy(layer).weight
    assert (twin.rate, twin.equal(layer.weight)) == (0.5, True)


def shares_its_handle(x, memo):
    twin = instance(type(x), x.detach().as_subclass(torch.Tensor).clone())
    twin.handle = x.handle
    return twin


class ByTable(Dense):
    special = {torch.Tensor.__deepcopy__: shares_its_handle}

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in cls.special:
            return cls.special[func](*args)
        return super().__torch_function__(func, types, args, kwargs)


class MixedByTable(reducers.ReducibleMixin, ByTable):
    pass


class CountsCopies(Dense):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__reduce_ex__:
            return str, ("reduced",)
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.Tensor.__deepcopy__:
            result.generation += 1
        return result


@pytest.mark.parametrize("cls", [ByTable, MixedByTable])
def test_a_handler_may_do_the_copying(cls):
    x = instance(cls, torch.ones(2))
    x.handle = []
    assert reducers.deepcopy([x])[0].handle is copy.deepcopy(x).handle is x.handle


def test_so_may_a_helper_of_the_handler_where_the_layer_cannot():
    def route(func):
        return shares_its_handle if func is torch.Tensor.__deepcopy__ else None

    class Routes(Dense):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            own = route(func)
            return own(*args) if own else super().__torch_function__(func, types, args, kwargs)

    x = instance(Routes, torch.ones(2))
    x.handle = threading.Lock()
    assert reducers.deepcopy(x).handle is x.handle


def test_a_handler_that_passes_the_call_on_gets_the_layers_copy():
    x = instance(CountsCopies, torch.ones(2))  # with no new_empty, which stock torch needs
    x.generation = 0
    assert reducers.deepcopy({"x": x})["x"].generation == 1
    assert reducers.loads(reducers.dumps(x)) == "reduced"


def test_a_second_dump_has_the_memory_as_it_is_then():
    stream, base = io.BytesIO(), torch.zeros(4)
    pickler = reducers.Pickler(stream)
    pickler.dump(base[:1])
    pickler.dump([base.add_(1)[1:], base[2:]])
    unpickler = pickle.Unpickler(io.BytesIO(stream.getvalue()))
    first, (second, third) = unpickler.load(), unpickler.load()
    third.add_(1)
    assert (first.tolist(), second.tolist()) == ([0], [1, 2, 2])


def test_libtorch_reads_a_leaf():
    data = saved({"w": torch.ones(2, requires_grad=True)}).getvalue()
    assert torch._C._pickle_load_obj(data)["w"].requires_grad


class Stateful(MixedDense):
    def __getstate__(self):
        return dict(vars(self))


@pytest.mark.parametrize("cls", [MixedDense, Stateful])
@pytest.mark.parametrize("transport", [copy.deepcopy, pickle.dumps])
def test_the_mixin_walks_a_shared_attribute_once(cls, transport, monkeypatch):
    walked = []

    def counting(root, visited, walk=_graph.reachable_tensors):
        before = len(visited)
        yield from walk(root, visited)
        walked.append(len(visited) - before)

    for module in (_graph, _memo):
        monkeypatch.setattr(module, "reachable_tensors", counting)
    table = [[number] for number in range(1000)]
    tensors = [instance(cls, torch.ones(1)) for _ in range(50)]
    for tensor in tensors:
        tensor.meta = {"table": table}
    transport(tensors)
    assert sum(walked) < 2 * len(table)
    assert not _mixin._under_way
