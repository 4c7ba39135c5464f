import copy
import dataclasses
import pickle
import threading

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline

from sound import Labelled, Measured, Sized
from subclass_lab import reducers, snapshot


@dataclasses.dataclass
class Geometry:
    affine: torch.Tensor
    spacing: np.ndarray
    axes: set


def image():
    x = Labelled(torch.arange(4.0))
    x._meta = {"geometry": Geometry(torch.eye(2), np.ones(2), {"x"}), 3: [float("nan"), None]}
    return x


def differences(first, second, ignore=()):
    return snapshot.diff(snapshot.take(first, ignore), snapshot.take(second, ignore))


def test_equal_instances_do_not_differ():
    assert differences(image(), image()) == []


def test_each_difference_has_its_path():
    changed = image()
    changed[2] = 7
    changed.labels = None
    changed._meta["geometry"].affine[1, 1] = 2
    changed._meta["geometry"].spacing = np.ones(3)
    changed._meta["geometry"].axes.add("y")
    changed._meta[3].pop()
    changed._meta["new"] = 1
    lines = [str(change).partition(" #")[0] for change in differences(image(), changed)]
    assert_expected_inline(
        "\n".join(lines),
        """\
the elements of x: expected 2 at flat index 2, got 7
x.labels: expected a dict, got None
x._meta.new is new, with 1
x._meta[3][1] is missing; it was None
the elements of x._meta.geometry.affine: expected 1 at flat index 3, got 2
x._meta.geometry.spacing: expected float64[2] [1.0, 1.0]
x._meta.geometry.axes: expected {'x'}, got {'x', 'y'}""",
    )


def test_ignore_takes_whole_steps():
    first, second = image(), image()
    first.scale, second.scale, first.scale_2, second.scale_2 = 1, 2, 3, 4
    assert [change.path for change in differences(first, second, ["scale"])] == [".scale_2"]


def test_an_attribute_equal_to_the_class_default_is_no_change():
    first, second = image(), image()
    first.labels = None
    del second.labels
    assert differences(first, second) == differences(second, first) == []


def test_it_runs_none_of_the_class_code_and_leaves_no_capsule():
    class Hostile(Sized):
        armed = False

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            assert not cls.armed
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise AssertionError

        def __getattr__(self, name):
            raise AssertionError

    x = Hostile(torch.ones(2, 3))
    Hostile.armed = True
    assert snapshot.take(x).facts["shape"] == (2, 3)
    assert vars(x).keys() == {"wrapped", "unit", "tags"}


def test_cycles_locks_and_other_processes():
    first, second = image(), image()
    for x in (first, second):
        x.me, x.lock = [x], threading.Lock()
    assert (
        snapshot.diff(pickle.loads(pickle.dumps(snapshot.take(first))), snapshot.take(second)) == []
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.repeat(200_000),
        lambda x: x.to_sparse(),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: (x * 1j).conj(),
        lambda x: torch.nested.nested_tensor([x, x[:1]]),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_values_of_other_kinds(convert):
    first, second = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 4.0])
    assert differences(convert(first), convert(first)) == []
    assert [change.aspect for change in differences(convert(first), convert(second))] == [
        "elements"
    ]


def test_freed_storage_is_left_freed():
    x = torch.ones(4)
    x.untyped_storage().resize_(0)
    assert snapshot.take(x).facts["elements"] == "freed"
    assert x.untyped_storage().nbytes() == 0


def test_too_large_a_state_says_so():
    x = image()
    x.chain = link = []
    for _ in range(200):
        link.append(link := [])
    with pytest.raises(snapshot.TooLarge, match=r"\.chain.*ignore"):
        snapshot.take(x)
    assert snapshot.take(x, ["chain"]).has("._meta.geometry")


def test_sharing():
    x = Measured(torch.ones(4))
    assert list(snapshot.shared_memory(x, x[2:])) == [".wrapped"]
    assert list(snapshot.shared_containers(x, copy.copy(x))) == [".tags"]
    assert snapshot.shared_memory(x, reducers.deepcopy(x)) == {}
    assert snapshot.shared_containers(x, reducers.deepcopy(x)) == {}
