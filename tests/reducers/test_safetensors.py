"""Subclasses in safetensors files."""

import collections
import dataclasses
import enum
import json
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from specimens import Dense, Locked, Mixed, Shell, Slotted, Versioned, Weight, instance
from subclass_lab import snapshot, zoo
from subclass_lab.reducers import load_safetensors, save_safetensors
from subclass_lab.subject.building import build_subject

GOLDEN = Path(__file__).with_name("golden") / "v1.safetensors"


# The golden file names these three by this module.
class Rounding(enum.Flag):
    UP = 1
    DOWN = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Scheme:
    dtype: torch.dtype
    rounding: Rounding


Block = collections.namedtuple("Block", "rows columns")
ALLOW = [Dense, Locked, Mixed, Shell, Slotted, Versioned, Weight, Rounding, Scheme, Block]


def grid():
    return torch.arange(6.0).reshape(2, 3)


def stored_objects():
    """What the golden file holds. Add to the format with a new file, never by changing these."""
    tied, inner = grid(), Slotted(grid().t(), dispatch_sizes_strides_policy="sizes")
    nested = Shell(inner, requires_grad=True)
    nested.scheme = Scheme(torch.int8, Rounding.UP | Rounding.DOWN)
    nested.meta = {Rounding.UP: Block(1, torch.Size([2])), (1, None): {2.5}, "b": frozenset([b"x"])}
    nested.more = [float("inf"), 1j, slice(1, None), range(3), torch.device("cpu"), torch.strided]
    nested.arrays = np.eye(2)[::-1], np.float32(2), np.array([b"ab"])
    objects = collections.OrderedDict(
        plain=tied,
        tied=tied.detach(),
        row=tied[1],
        transposed=grid().t(),
        parameter=nn.Parameter(grid()),
        own_state=instance(Versioned, grid(), True),
        nested=nested,
        conjugate=Shell((grid() * 1j).to(torch.complex128).conj()),
        sparse=grid().to_sparse(),
        meta=grid().to("meta")[1:],
        step=7,
    )
    objects._metadata = {"": {"version": 2}}
    return objects


def differences(first, second):
    return [str(change) for change in snapshot.diff(snapshot.take(first), snapshot.take(second))]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def round_trip(state, path, allow=ALLOW):
    save_safetensors(state, path)
    return load_safetensors(path, allow)


def test_every_kind_of_node_and_the_golden_file(path):
    for loaded in (round_trip(stored_objects(), path), load_safetensors(GOLDEN, ALLOW)):
        assert differences(stored_objects(), loaded) == []
        assert loaded._metadata == {"": {"version": 2}}
        assert loaded["nested"].scheme == stored_objects()["nested"].scheme
        loaded["row"].zero_()
        assert loaded["plain"].sum() == loaded["tied"].sum() == 3


def test_it_is_an_ordinary_file(path):
    state = {"w": Shell(grid()), "w.held": grid().t(), "__metadata__": grid(), "b": grid()[0]}
    save_safetensors(state, path, {"author": "x"})
    entries = safetensors.torch.load_file(path)
    assert (len(entries), entries["w.held"].equal(grid().t())) == (4, True)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata().keys() == {"format", "author", "subclass_lab"}
    assert differences(state, load_safetensors(path, [Shell])) == []
    safetensors.torch.save_file({"b": grid()}, path)
    assert differences({"b": grid()}, load_safetensors(path)) == []


@pytest.mark.parametrize("info", zoo.subclass_db.values(), ids=lambda info: info.name)
def test_a_module_of_the_zoo_with_tied_weights(info, path):
    subject = build_subject(info, "cpu", 0)
    model = nn.Sequential(nn.Module(), nn.Module())
    model[0].weight = model[1].weight = subject.make(as_param=True)
    loaded = round_trip(model.state_dict(), path, [subject.cls])
    assert differences(model.state_dict(), loaded) == []
    assert snapshot.shared_memory(*loaded.values())
    assert subject.read(loaded["1.weight"]).equal(subject.read(model[0].weight))


@st.composite
def windows(draw):
    dtype = draw(st.sampled_from([torch.uint8, torch.int16, torch.int32, torch.complex128]))
    size = draw(st.lists(st.integers(0, 3), max_size=3))
    stride = [draw(st.integers(0, 4)) for _ in size]
    return dtype, size, stride, draw(st.integers(0, 9)), draw(st.sampled_from([None, Dense, Shell]))


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.lists(windows(), min_size=1, max_size=4))
def test_any_views_of_one_storage(tmp_path_factory, described):
    memory = torch.arange(640).remainder(61).to(torch.uint8)
    views = [memory.view(dtype).as_strided(*geometry) for dtype, *geometry, _ in described]
    state = {
        n: instance(d[-1], view) if d[-1] else view
        for n, (d, view) in enumerate(zip(described, views, strict=True))
    }
    loaded = round_trip(state, tmp_path_factory.getbasetemp() / "views.safetensors")
    assert list(map(type, loaded.values())) == list(map(type, state.values()))
    plain = [getattr(t, "held", t) for t in loaded.values()]
    for outer, inner in zip(loaded.values(), plain, strict=True):
        assert outer.stride() == inner.stride()
        assert outer.storage_offset() == inner.storage_offset() or not inner.numel()
    assert [t.tolist() for t in plain] == [t.tolist() for t in views]
    if views[0].numel():
        for group in (plain, views):
            group[0][(0,) * views[0].dim()] = 99
        assert [t.tolist() for t in plain[1:]] == [t.tolist() for t in views[1:]]


def test_a_slice_leaves_the_rest_of_its_storage_out(path):
    rows = torch.zeros(100, 1000)
    loaded = round_trip(
        {"w": zoo.LoggingTensor(rows)[-1], "b": rows[3, :9]}, path, zoo.LoggingTensor
    )
    assert loaded["w"].storage_offset() == loaded["w"].wrapped.storage_offset() == 0
    assert path.stat().st_size < 5000


def test_its_own_state_methods_are_honoured(path):
    x = Locked(grid())
    x.lock = threading.Lock()
    assert round_trip({"x": x}, path)["x"].lock not in (None, x.lock)


def test_it_loads_onto_a_device(path):
    save_safetensors({"w": Shell(grid())}, path)
    loaded = load_safetensors(path, [Shell], device="meta")["w"]
    assert loaded.is_meta and loaded.held.is_meta


def nested_lists(levels):
    return [nested_lists(levels - 1)] if levels else []


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (lambda x: {"a": [1, threading.Lock()]}, r"state_dict\['w'\].meta\['a'\]\[1\] \(a lock\)"),
        (lambda x: Scheme(len, 0), r"\.meta\.dtype \(a builtin_function_or_method\)"),
        (lambda x: [x], r"meta\[0\] .* leads back to itself"),
        (lambda x: nested_lists(150), "more than 100 levels"),
        (lambda x: np.array([x.shape, None], dtype=object), "objects or records"),
        (lambda x: torch.nested.nested_tensor([grid()], layout=torch.jagged), "store its parts"),
    ],
)
def test_what_it_cannot_hold_is_named_and_the_old_file_stays(path, value, words):
    x = Shell(grid())
    save_safetensors({"w": x}, path)
    before, x.meta = path.read_bytes(), value(x)
    with pytest.raises(TypeError, match=words):
        save_safetensors({"w": x}, path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_only_allowed_classes_are_built():
    with pytest.raises(ValueError, match=r"not allowed: 'specimens.Slotted', '\w+.Block'\. Pass"):
        load_safetensors(GOLDEN, set(ALLOW) - {Slotted, Block})
    with pytest.raises(TypeError, match="allow takes classes"):
        load_safetensors(GOLDEN, ["specimens.Shell"])


def test_a_file_cut_anywhere_is_called_truncated(path):
    whole = GOLDEN.read_bytes()
    for length in [*range(0, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
            load_safetensors(path, ALLOW)
    torch.save({}, path)
    with pytest.raises(ValueError, match="is not a safetensors file"):
        load_safetensors(path)


W = {"kind": "tensor", "entry": "w", "dtype": "float32", "size": [2, 3]}
DOUBLING = [{"kind": "tuple", "items": [[n], [n]]} for n in range(60)]


def structure(*nodes):
    root = {"kind": "dict", "items": ["w", [len(nodes) - 1]]}
    return json.dumps({"version": 1, "nodes": [*nodes, root]})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"version": 2}', "format version 2, .* upgrade subclass-lab"),
        ("{", "not JSON"),
        ("[]", "no version"),
        ("[" * 100_000, "more than 100 levels"),
        (structure(W, *({"kind": "list", "items": [[n]]} for n in range(101))), "100 levels"),
        (structure(W, *DOUBLING, {"kind": "set", "items": [[60]]}), "a key of more than"),
        (structure(W | {"entry": "v"}), "there is no entry 'v'"),
        (structure(W | {"size": [3, 2]}), r"is torch.float32 \(2, 3\), not"),
        (structure(W | {"stride": [9, 1], "offset": 0, "bits": {}}), "too small"),
        (structure(W | {"restride": [10**12, 1]}), "leave gaps"),
        (structure(W | {"dtype": "onnx"}), "no dtype or layout 'onnx'"),
        (structure({"kind": "list"}), "nothing refers to the entry 'w'"),
        (structure({"kind": "list", "items": [[0]]}), "neither an atom nor an earlier node"),
        (structure(W, {"kind": "call"}), "not a kind of node"),
        (structure(W, {"kind": "enum", "class": "specimens.Shell", "items": ["x"]}), "not an enum"),
        (structure(W, {"kind": "dataclass", "class": "wave.Wave_read"}), "not allowed"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_structure_is_refused(path, text, words):
    safetensors.torch.save_file({"w": grid()}, path, {"subclass_lab": text})
    with pytest.raises(ValueError, match=words):
        load_safetensors(path, ALLOW)
    assert "wave" not in sys.modules


def test_an_attribute_of_the_same_geometry_moves_no_window(path):
    dense = torch.arange(8.0)[:, None].repeat(1, 4)
    shard = zoo.QuantizedTensor.from_dense(dense)[4:6]
    shard.master = dense[4:6]
    loaded = round_trip({"w": shard}, path, zoo.QuantizedTensor)["w"]
    assert loaded.tolist() == shard.tolist() and loaded.master.equal(shard.master)


@pytest.mark.parametrize("name", ["8_e8m0fnu", "8_e4m3fnuz", "8_e5m2fnuz", "4_e2m1fn_x2"])
def test_narrow_floats_are_entries_of_their_own_dtype(name, path):
    if not (dtype := getattr(torch, f"float{name}", None)):
        pytest.skip("this torch has no such dtype")
    codes = torch.arange(6, dtype=torch.uint8).view(2, 3)
    state = {
        "w": codes.view(dtype),
        "t": codes.clone().view(dtype).t(),
        "one": codes[0, 1].clone().view(dtype),
    }
    loaded = round_trip(state, path)
    assert all(loaded[n].view(torch.uint8).equal(x.view(torch.uint8)) for n, x in state.items())
    assert safetensors.torch.load_file(path)["w"].view(torch.uint8).equal(codes)
    assert safetensors.torch.load_file(path)["w"].dtype is loaded["one"].dtype is dtype


def test_what_saves_loads(path):
    spread = torch.sparse_coo_tensor([[0, 1]], torch.ones(1).expand(2), (3,), check_invariants=True)
    loaded = round_trip({"text": [np.str_(""), np.bytes_(b"")], "sparse": spread}, path)
    assert loaded["text"] == ["", b""] and loaded["sparse"].to_dense().tolist() == [1, 1, 0]
    beyond = torch.sparse_coo_tensor([[5]], [1.0], (3,), check_invariants=False)
    for state in ({"w": beyond}, {tuple(range(20_000)): 1}):
        with pytest.raises(TypeError, match="cannot be saved"):
            save_safetensors(state, path)
    assert load_safetensors(path).keys() == loaded.keys()


def on_the_entry(size, **more):
    return {"kind": "tensor", "entry": "e", "dtype": "uint8", "size": size, **more}


EXPANDED = on_the_entry([2**30], stride=[0], offset=0, bits={})
AS_AN_ARRAY = {"kind": "array", "dtype": "|u1", "size": [-1], "items": [[0]]}
MANY_NAMES = {"kind": "dict", "items": [x for n in range(2000) for x in (f"a{n}", 0)]}


@pytest.mark.parametrize(
    "nodes",
    [
        [EXPANDED, AS_AN_ARRAY],
        [on_the_entry([2**20]), *[AS_AN_ARRAY] * 100],
        [on_the_entry([2**20], restride=[1])] * 100,
        [EXPANDED, {"kind": "sparse", "layout": "sparse_coo", "size": [1], "items": [[0], [0]]}],
        [MANY_NAMES, *[{"kind": "ordered_dict", "items": [[0]]}] * 2000],
    ],
)
def test_a_file_builds_no_more_than_it_holds(nodes, path):
    structure = json.dumps({"version": 1, "nodes": [*nodes, {"kind": "dict", "items": []}]})
    entries = {"e": torch.ones(2**20, dtype=torch.uint8)}
    safetensors.torch.save_file(entries, path, {"subclass_lab": structure})
    with pytest.raises(ValueError, match="than the file"):
        load_safetensors(path)
