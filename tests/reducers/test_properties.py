"""Any tensor, through any transport, comes back the same."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specimens import DEEP, TRANSPORTS, Dense, Mixed, Shell, Slotted, Versioned, Weight, instance
from subclass_lab import snapshot
from subclass_lab._torch import shell

QUICK = settings(max_examples=60, derandomize=True, database=None, deadline=None)
DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
    },
    key=str,
)
CLASSES = [torch.Tensor, torch.nn.Parameter, Dense, Versioned, Weight, Shell, Slotted, Mixed]
FLAGS = st.fixed_dictionaries(
    {},
    optional={
        "dispatch_sizes_strides_policy": st.sampled_from(["sizes", "strides"]),
        "dispatch_device": st.just(True),
        "dispatch_layout": st.just(True),
    },
)
VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
    | st.builds(torch.ones, st.just(2)),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)
# "shape" and "data" are also properties of Tensor, which setattr would trip over.
ATTRIBUTES = st.dictionaries(
    st.sampled_from(["tag", "_cache", "shape", "data"]), VALUES, max_size=3
)


def new_storage():
    return torch.arange(2048).remainder(2).to(torch.uint8).untyped_storage()


@st.composite
def tensors(draw, storage=None):
    dtype = draw(st.sampled_from(DTYPES) | st.sampled_from([torch.float32, torch.complex64]))
    size = draw(st.lists(st.integers(0, 3), max_size=3))
    stride = [draw(st.integers(0, 9)) for _ in size]
    bits = draw(st.sets(st.sampled_from(["conj", "neg"]))) if dtype is torch.complex64 else ()
    if storage is None:
        storage = (
            torch.UntypedStorage(2048, device="meta")
            if draw(st.integers(0, 5)) == 0
            else new_storage()
        )
    geometry = size, stride, draw(st.integers(0, 9))
    data = shell.make_plain(
        storage, shell.Shell(*geometry, dtype, None, None, False, dict.fromkeys(bits, True), {})
    )
    cls = draw(st.sampled_from(CLASSES))
    trains = dtype in (torch.float32, torch.complex64) and draw(st.booleans())
    tensor = instance(cls, data, trains, **(draw(FLAGS) if issubclass(cls, Shell) else {}))
    if draw(st.booleans()):
        tensor.size(), tensor.stride()
    vars(tensor).update(draw(ATTRIBUTES))
    return tensor


def assert_round_trip(original, transport):
    before, keys = snapshot.take(original), [set(vars(t)) for t in tensors_in(original)]
    copy = transport(original)
    assert snapshot.diff(before, snapshot.take(copy)) == []
    assert snapshot.diff(before, snapshot.take(original)) == []
    assert keys == [set(vars(t)) for t in tensors_in(original)]
    return copy


def tensors_in(obj):
    return [part for _, part in snapshot.walk(obj) if isinstance(part, torch.Tensor)]


@pytest.mark.parametrize("transport", TRANSPORTS)
@QUICK
@given(tensor=tensors())
def test_any_tensor(transport, tensor):
    assert assert_round_trip(tensor, TRANSPORTS[transport]) is not tensor


@pytest.mark.parametrize("transport", DEEP)
@QUICK
@given(data=st.data())
def test_sharing_and_cycles(transport, data):
    storages = [new_storage(), new_storage()]
    homes = data.draw(st.lists(st.integers(0, 1), min_size=1, max_size=3))
    group = [data.draw(tensors(storages[home])) for home in homes]
    links = [data.draw(st.none() | st.integers(0, len(group) - 1)) for _ in group]
    for tensor, link in zip(group, links, strict=True):
        if link is not None:
            tensor.link, tensor.nested = group[link], {"again": (group[link],)}

    copies = assert_round_trip([*group, group[0]], DEEP[transport])

    assert copies.pop() is copies[0]
    for copy, link in zip(copies, links, strict=True):
        assert link is None or copy.link is copy.nested["again"][0] is copies[link]
    addresses = [shell.storage_of(getattr(copy, "held", copy)).data_ptr() for copy in copies]
    assert [addresses.index(a) for a in addresses] == [homes.index(home) for home in homes]
    shares_by_design = transport == "forking"
    assert shares_by_design or not {s.data_ptr() for s in storages} & set(addresses)
