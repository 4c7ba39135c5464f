import pytest
import torch
from torch.testing._internal import common_subclass
from torch.testing._internal.two_tensor import TwoTensor

from broken.rewriting import Rewriting
from lab import judged, statuses
from sound import Measured
from subclass_lab import SubclassInfo, check_subclass, zoo
from subclass_lab._torch.dispatch import tensors_in
from subclass_lab.checks.ops.trials import OPERATORS, fitted_trials
from subclass_lab.results import operator_coverage
from subclass_lab.subject.building import build_subject

aten = torch.ops.aten


def sweep(subject, *names):
    return list(judged(subject, *(f"ops.opinfo[op={name}]" for name in names)))


class Partial(Measured):
    @classmethod
    def compute(cls, func, args, kwargs):
        name = func.overloadpacket.__name__.rstrip("_")
        if name == "mm":
            raise NotImplementedError(func)
        return func(*args, **kwargs) + 1 if name == "cosh" else func(*args, **kwargs)


def test_coverage_counts_and_names_what_to_implement():
    results = sweep(Partial, "sin", "cosh", "mm", "linalg.multi_dot", "rand_like", "empty_like")
    assert operator_coverage(results)["Partial"] == {
        "right": 1,
        "wrong": 1,
        "unsupported": 2,
        "upstream": 0,
        "not_tried": 2,
        "implement_next": {"aten.mm.default": 2},
    }


def test_loading_the_database_leaves_the_backend_flags_free():
    assert len(OPERATORS) > 500
    assert not torch.backends.flags_frozen()


class WrongForInt16(Measured):
    @classmethod
    def compute(cls, func, args, kwargs):
        is_hit = func is aten.neg.default and args[0].dtype is torch.int16
        return args[0].clone() if is_hit else func(*args, **kwargs)


@pytest.mark.parametrize(("thorough", "status"), [(False, "pass"), (True, "fail")])
def test_thorough_tries_every_dtype(thorough, status):
    report = check_subclass(WrongForInt16, only="ops.opinfo[op=neg]", thorough=thorough)
    assert [result.status for result in report.results] == [status]


def test_a_class_with_one_shape_is_tried_at_that_shape():
    info = SubclassInfo("fixed", from_dense=Partial, shapes=[(3, 7)], dtypes=[torch.float32])
    assert [sweep(info, name)[0].status for name in ("cosh", "sin")] == ["fail", "pass"]


class IgnoresScaling(zoo.QuantizedTensor):
    def mul_(self, other):
        return self


def test_no_tolerance_excuses_a_lost_write():
    info = SubclassInfo("lax", from_dense=IgnoresScaling.from_dense, atol=1e3, autograd="frozen")
    [result] = judged(info, "aliasing.in-place-lands[as_param=False,family=arithmetic]")
    assert (result.status, result.cause) == ("fail", "a write is lost")


@pytest.mark.parametrize("cls", [common_subclass.SparseTensor, common_subclass.DiagTensorBelow])
def test_pytorchs_own_classes_lose_writes(cls):
    theirs = common_subclass.subclass_db[cls]
    results = judged(SubclassInfo(theirs.name, theirs.create_fn), "aliasing.in-place-lands")
    assert {(result.status, result.cause) for result in results} == {("fail", "a write is lost")}


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
@pytest.mark.parametrize(
    "factory",
    [
        lambda dense: TwoTensor(dense, dense * 3),
        lambda dense: torch.masked.masked_tensor(dense, dense.abs() < 1),
    ],
    ids=["two values", "masked"],
)
def test_a_class_with_no_dense_twin_is_not_held_to_one(factory):
    assert statuses(factory, "ops.own-precision[dtype=float32]", "ops.opinfo[op=sum]") == {"skip"}
    assert statuses(factory, "copy.deepcopy-equal") == {"pass"}


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("nn.functional.linear", "mm"),
        ("addmm", "addmm"),
        ("matmul", "mm"),
        ("nn.functional.embedding", "embedding"),
    ],
)
def test_a_weight_of_one_shape_meets_the_operators_that_models_use(name, operator):
    def weight(cls):
        return SubclassInfo("w", from_dense=cls, shapes=[(8, 16)], dtypes=[torch.float32])

    wrong = {op: lambda func, *args, **kwargs: -func(*args, **kwargs) for op in (operator, "addmm")}
    broken = type("Negates", (Rewriting,), {"rewrites": wrong})
    assert [sweep(weight(cls), name)[0].status for cls in (Measured, broken)] == ["pass", "fail"]


def test_a_sample_that_would_grow_too_large_is_never_built(monkeypatch):
    sizes, index_select = [], torch.Tensor.index_select

    def counted(tensor, dim, index):
        sizes.append(tensor.numel() // tensor.shape[dim] * len(index))
        return index_select(tensor, dim, index)

    subject = build_subject(SubclassInfo("x", from_dense=Measured, shapes=[(256, 256)]), "cpu", 0)
    monkeypatch.setattr(torch.Tensor, "index_select", counted)
    assert list(fitted_trials(subject, OPERATORS["matmul"]))
    assert 0 < max(sizes) <= 10**6


def test_a_result_that_would_fill_memory_is_not_blamed_on_a_large_instance():
    instance = Measured(torch.randn(256, 256))
    ended = {r.id: r.status for r in sweep(instance, "diag_embed", "sin")}
    assert ended == {
        "ops.opinfo[op=diag_embed]": "skip",
        "ops.opinfo[op=sin]": "pass",
    }


@pytest.mark.parametrize("name", ["linalg.ldl_solve", "lu_solve"])
def test_resized_pivots_stay_in_range(name):
    """The kernels read outside their memory otherwise."""
    subject = build_subject(SubclassInfo("x", from_dense=Measured, shapes=[(4, 4)]), "cpu", 0)
    tensors = [t for trial in fitted_trials(subject, OPERATORS[name]) for t in tensors_in(trial)]
    pivots = torch.cat([t.flatten() for t in tensors if t.dtype is torch.int32])
    assert 1 <= pivots.min() <= pivots.max() <= 4
