"""Tests that register the simulated device. test_simulated.py runs them in a process apart."""

import contextlib
import copy
import io
import itertools
import pickle
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from torch import nn
from torch.nn import functional as F

from subclass_lab._torch import dispatch, opinfo
from subclass_lab._torch.simulated import as_cuda
from subclass_lab._torch.simulated.holes import NotSimulated
from subclass_lab.oracle.operators import traits_of
from subclass_lab.oracle.values import mismatch

VALUES = torch.arange(6.0).view(2, 3)


@pytest.fixture
def x(sim_device):
    return VALUES.to(sim_device)


def test_its_tensors_are_plain_and_alias(x):
    row = x[1]
    row.zero_()
    assert (type(x), str(x.device), x.tolist()) == (torch.Tensor, "sim:0", [[0, 1, 2], [0, 0, 0]])
    x.resize_(100).fill_(7)
    assert (row.tolist(), dispatch.share_storage(x, row)) == ([7] * 3, True)


@pytest.mark.parametrize(
    "mistake",
    [
        "x + VALUES",
        "VALUES @ x.t()",
        "torch.cat([x, VALUES])",
        "torch.tensor(1.0).add_(x.sum())",
        "VALUES[torch.tensor([1], device=x.device)]",
        "x.index_select(0, torch.tensor([1]))",
        "torch.cat([x[0], torch.tensor(1.0)[None]])",
        "x[0, 0].index_select(0, torch.tensor(0))",
        "x.scatter_add(0, x[:1].long() * 0, torch.tensor(1.0))",
        "torch.addmm(torch.tensor(1.0), x, x.t())",
        "x.clamp(min=torch.tensor(1.0))",
        "x.masked_fill(torch.tensor(True), 1)",
        "x.lerp(torch.tensor(1.0), 0.5)",
        "x.normal_(generator=torch.Generator())",
        "x.to('sim:1')",
        "x.numpy()",
        "x.pin_memory()",
    ],
)
def test_it_refuses_what_a_gpu_refuses(x, mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"device|CPU tensors"):
        eval(mistake)


def test_it_takes_what_a_gpu_takes(x):
    assert (x * torch.tensor(2))[torch.tensor([1])].tolist() == [[6, 8, 10]]
    assert x.copy_(-VALUES).to("cpu", non_blocking=True).equal(-VALUES)
    one = torch.tensor(1.0)
    assert x.clone().mul_(one).masked_fill(x < 0, one).sum() == x.fill_(one).sum() - 1
    assert torch.where(x > 0, one, x).equal(torch._foreach_mul([x], one)[0])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("pass", None),
        ("scale = scale.cpu()", "same device"),
        ("left = left.t().contiguous().t()", "row-major"),
        ("right = right.contiguous()", "column-major"),
        ("right = right[:, :1].expand(32, 16)", "column-major"),
        ("scale = scale.to(torch.float8_e8m0fnu)", "no float8 product with a scale for each block"),
        ("right = right[:, :8]", "multiples of 16"),
        ("left, right = left[:, :8], right[:8]", "multiples of 16"),
        ("left, right = left.to(torch.float8_e5m2), right.to(torch.float8_e5m2)", "e5m2"),
    ],
)
def test_a_float8_product_follows_cudas_rules(sim_device, change, complaint):
    left, right = (torch.ones(n, 32, device=sim_device).to(torch.float8_e4m3fn) for n in (3, 16))
    given = {"left": left, "right": right.t(), "scale": torch.tensor(0.5, device=sim_device)}
    exec(change, {"torch": torch}, given)
    with pytest.raises(RuntimeError, match=complaint) if complaint else contextlib.nullcontext():
        product = torch._scaled_mm(*given.values(), given["scale"], out_dtype=torch.float32)
        assert product.cpu().equal(torch.full((3, 16), 8.0))


def test_it_takes_no_scalar_where_torchs_own_table_wants_one_device():
    table = Path(torchgen.__file__).with_name("packaged") / "ATen/native/native_functions.yaml"
    taken, strict = [], 0
    for entry in yaml.load(table.read_text(), yaml.CSafeLoader):
        has_a_kernel = "structured_delegate" in entry or "CUDA" in str([*entry.get("dispatch", ())])
        name, _, overload = entry["func"].partition("(")[0].partition(".")
        op = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
        if op and has_a_kernel and entry.get("device_check") != "NoCheck":
            given = [
                a.name for a in op._schema.arguments if "Tensor" in str(a.type) and not a.is_out
            ]
            strict += len(given) > 1
            taken += [str(op) for a in given if given[1:] and as_cuda.takes_a_scalar(op, a)]
    assert (taken, strict > 100) == ([], True)


def saved(x, **options):
    stream = io.BytesIO()
    torch.save(x, stream, **options)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def test_storages(x):
    legacy = saved(x, _use_new_zipfile_serialization=False)
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)), saved(x), legacy):
        assert (twin.equal(x), twin.data_ptr() != x.data_ptr()) == (True, True)
    storage = torch.UntypedStorage(4, device=x.device).fill_(3)
    assert (storage.resize_(9).nbytes(), storage[1:3].tolist(), storage.new().device) == (
        9,
        [3, 3],
        x.device,
    )


def test_it_has_a_random_stream_of_its_own(x):
    torch.manual_seed(1)
    host, first, second = torch.get_rng_state(), torch.rand_like(x), torch.rand_like(x)
    assert (torch.get_rng_state().equal(host), first.equal(second)) == (True, False)
    torch.manual_seed(1)
    generator = torch.Generator(x.device).manual_seed(1)
    assert torch.rand(2, 3, generator=generator, device=x.device).equal(first)
    assert (torch.rand_like(x).equal(first), isinstance(generator, torch.Generator)) == (True, True)


def test_autocast_leaves_the_cpu_alone(x):
    with torch.autocast("sim", torch.bfloat16):
        results = F.linear(x, x), F.mse_loss(x.half(), x.half()), x * 2, VALUES @ VALUES.t()
    assert [r.dtype for r in results] == [torch.bfloat16] + [torch.float32] * 3


def test_pinned_memory(x):
    pinned = VALUES.pin_memory(), torch.zeros(2, pin_memory=True), x.to("cpu", non_blocking=True)[1]
    assert [t.is_pinned() for t in (*pinned, VALUES, pinned[0] + 1, x)] == [True] * 3 + [False] * 3
    assert pinned[0].equal(VALUES)


class Failing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: {}["in a Function"])


def test_an_exception_gets_out_of_backward(x):
    x.requires_grad_()
    for _ in range(20):  # often enough for Python to specialize the guard's code
        hooked = x * 2
        hooked.register_hook(lambda grad: {}["in a hook"])
        for result, where in ((hooked, "in a hook"), (Failing.apply(x), "in a Function")):
            with pytest.raises(KeyError, match=where):
                result.sum().backward()
    x.sum().backward()
    assert x.grad.cpu().equal(torch.ones(2, 3))


def test_a_model_trains_as_on_the_cpu(sim_device):
    def trained(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.LayerNorm(3), nn.Linear(3, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        model.to(device)  # which keeps the Parameters that the optimizer has
        for _ in range(3):
            model(VALUES.to(device)).square().sum().backward()
            optimizer.step()
        return [p.detach().cpu() for p in model.parameters()]

    torch.testing.assert_close(trained(sim_device), trained("cpu"))


def comparable(tensor):
    return tensor.detach().cpu().to(torch.complex64 if tensor.is_complex() else None).to_dense()


def outcome(op, variant, sample, device):
    """The results, the operands afterwards and their gradients, or else the exception."""

    def placed(value):
        if isinstance(value, torch.Tensor):
            trains = variant is op.op and op.supports_autograd and value.requires_grad
            return value.detach().to(device, copy=True).requires_grad_(trains)
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value

    first, args, kwargs = dispatch.tree_map(placed, (sample.input, sample.args, sample.kwargs))
    if op.name == "tensor_split":  # its sizes stay on the CPU
        args = sample.args
    torch.manual_seed(0)
    try:
        results = dispatch.tree_leaves(variant(first, *args, **kwargs))
        if roots := [r.abs().sum() for r in dispatch.tensors_in(results) if r.requires_grad]:
            sum(roots).backward()
    except Exception as error:
        return error
    operands = dispatch.tensors_in((first, args, kwargs))
    everything = [*results, *operands, *(t.grad for t in operands if t.is_leaf)]
    return dispatch.tree_map_only(torch.Tensor, comparable, everything)


def test_every_operator_agrees_with_the_cpu(sim_device):
    agreeing, holes, wrong = set(), set(), {}
    for name, op in opinfo.operators().items():
        dtypes = [
            d for d in (torch.float32, torch.int64, torch.complex64) if op.supports_dtype(d, "cpu")
        ]
        if traits_of(op.name).why_not:
            continue
        for dtype, variant in itertools.product(dtypes, filter(None, (op.op, op.inplace_variant))):
            trains = dtype is torch.float32
            for sample in itertools.islice(
                op.sample_inputs_func(op, "cpu", dtype, trains), 0, 3, 2
            ):
                if isinstance(due := outcome(op, variant, sample, "cpu"), Exception):
                    continue
                got = outcome(op, variant, sample, sim_device)
                if isinstance(got, NotSimulated):
                    holes.add(name)
                elif problem := got if isinstance(got, Exception) else mismatch(got, due):
                    wrong[name] = str(problem)[:200]
                else:
                    agreeing.add(name)
    print(len(agreeing), "operators agree; not simulated:", sorted(holes))
    assert wrong == {}
    assert (len(agreeing) > 600, [name for name in holes if "sparse" not in name]) == (True, [])
