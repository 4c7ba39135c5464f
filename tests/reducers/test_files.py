"""Files: their format, their safety, and what happens when things go wrong."""

import io
import os
import pickle
import pickletools
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

from specimens import Dense, Mixed, Shell, Slotted, Versioned, Weight, instance, saved
from subclass_lab import reducers, snapshot
from subclass_lab._torch import shell
from subclass_lab.reducers import rebuild_v1

GOLDEN = Path(__file__).with_name("golden")
SIZES = {"dispatch_sizes_strides_policy": "sizes"}
CLASSES = [Dense, Mixed, Shell, Slotted, Versioned, Weight]


def grid():
    return torch.arange(6.0).reshape(2, 3)


def stored_objects():
    """What the golden files hold. Add to the format with a new file, never by changing these."""
    flat, parameter = grid(), nn.Parameter(grid())
    parameter.tag = "x"
    return {
        "views": [flat[1], flat.view(torch.int32)],
        "parameter": parameter,
        "leaf": instance(Dense, grid(), True),
        "own_state": instance(Versioned, grid(), True),
        "flags": Slotted(grid(), dispatch_device=True, dispatch_layout=True, **SIZES),
        "conj": Shell((grid() * 1j).conj()),
        "meta": grid().to("meta")[1:],
    }


def cycle():
    tensor = Shell(grid())
    tensor.me = tensor
    return tensor


def assert_same(first, second):
    assert snapshot.diff(snapshot.take(first), snapshot.take(second)) == []


def test_golden_checkpoint():
    with torch.serialization.safe_globals(CLASSES):
        assert_same(stored_objects(), reducers.load(GOLDEN / "v1.pt"))


def test_golden_pickle():
    objects, looped = reducers.loads((GOLDEN / "v1.pickle").read_bytes())
    assert_same(stored_objects(), objects)
    assert looped.me is looped


def named_functions(data):
    names = (arg for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL")
    return " ".join(name.replace(" ", ".") for name in names if "rebuild" in name)


def test_which_functions_a_file_names():
    lines = [
        f"{name}: {named_functions(zipfile.ZipFile(saved(obj)).read('archive/data.pkl'))}"
        for name, obj in stored_objects().items()
    ]
    lines.append(f"dumps: {named_functions(reducers.dumps(cycle(), 2))}")
    text = "\n".join(lines).replace("subclass_lab.reducers.", "").replace("torch._utils.", "")
    assert_expected_inline(
        text.replace("torch._tensor.", ""),
        """\
views: _rebuild_tensor_v2 _rebuild_tensor_v3
parameter: _rebuild_parameter_with_state _rebuild_tensor_v2
leaf: _rebuild_from_type_v2 _rebuild_tensor_v2
own_state: _rebuild_from_type_v2 rebuild_v1.subclass _rebuild_tensor_v2
flags: _rebuild_from_type_v2 rebuild_v1.wrapper _rebuild_tensor_v2
conj: _rebuild_from_type_v2 rebuild_v1.wrapper _rebuild_tensor_v2
meta: rebuild_v1.meta_tensor
dumps: _rebuild_from_type_v2 _rebuild_wrapper_subclass rebuild_v1.strided rebuild_v1.storage rebuild_v1.state""",
    )


def test_files_open_safely_without_this_package(tmp_path):
    (tmp_path / "theirs.py").write_text("import torch\nclass Theirs(torch.Tensor): pass\n")
    write = (
        "import torch, theirs; from subclass_lab import reducers\n"
        "x = torch.Tensor._make_subclass(theirs.Theirs, torch.ones(2), True); x.tag = 'kept'\n"
        "reducers.save([x, torch.ones(2).to(torch.float8_e5m2), torch.nn.Parameter(x)], 'f.pt')"
    )
    read = (
        "import sys; sys.modules['subclass_lab'] = None; import torch, theirs\n"
        "torch.serialization.add_safe_globals([theirs.Theirs])\n"
        "x, small, p = torch.load('f.pt', weights_only=True)\n"
        "print(type(x).__name__, x.tag, x.is_leaf, x.requires_grad, small.dtype, p._is_param)"
    )
    for code in (write, read):
        done = subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
        )
    assert done.stdout == "Theirs kept True True torch.float8_e5m2 True\n"


def test_load_is_as_safe_as_torchs():
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        reducers.load(saved(Shell(grid())))


WRAPPER = [
    Shell,
    torch.float32,
    (2,),
    (1,),
    0,
    torch.strided,
    torch.device("cpu"),
    False,
    {},
    SIZES,
]


@pytest.mark.parametrize(
    ("index", "value"),
    [
        (0, dict),
        (0, Dense),
        (1, "float32"),
        (2, (-2,)),
        (3, (1, 1)),
        (4, 2**70),
        (5, None),
        (6, "cpu"),
        (7, 1),
        (8, {"conj": True}),
        (9, {"storage_size": 8}),
        (9, {shell.POLICY: "other"}),
        (9, [("dispatch_device", True)]),
    ],
)
def test_allowlisted_functions_validate(index, value):
    assert type(rebuild_v1.wrapper(*WRAPPER)) is Shell
    with pytest.raises(pickle.UnpicklingError, match="invalid tensor record"):
        rebuild_v1.wrapper(*WRAPPER[:index], value, *WRAPPER[index + 1 :])


def test_the_other_allowlisted_functions_validate():
    for call in (
        lambda: rebuild_v1.subclass(Dense, Shell(grid()), False, {}),
        lambda: rebuild_v1.subclass(Dense, grid(), False, SIZES),
        lambda: rebuild_v1.meta_tensor(torch.float32, (2,), (-1,), 0, False, {}),
    ):
        with pytest.raises(pickle.UnpicklingError, match="invalid tensor record"):
            call()


def to_meta(storage, location):
    return torch.UntypedStorage(storage.nbytes(), device="meta")


@pytest.mark.parametrize("location", ["meta", torch.device("meta"), {"cpu": "meta"}, to_meta])
@pytest.mark.parametrize("flags", [{}, SIZES])
def test_map_location_moves_wrappers(location, flags):
    loaded = reducers.load(saved(Shell(grid(), **flags)), location, weights_only=False)
    assert loaded.is_meta
    assert loaded.held.is_meta
    assert not pickle.loads(pickle.dumps(Shell(grid()))).is_meta


def test_mmap_and_skip_data(tmp_path):
    path = tmp_path / "model.pt"
    reducers.save(Shell(grid()), path)
    assert_same(Shell(grid()), reducers.load(path, weights_only=False, mmap=True))
    with torch.serialization.skip_data():
        reducers.save(Shell(grid()), path)
    assert reducers.load(path, weights_only=False).held.tolist() == [[0, 0, 0]] * 2


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.pt"
    reducers.save(grid(), path)
    with pytest.raises(pickle.PicklingError):
        reducers.save([grid(), threading.Lock()], path)
    assert torch.equal(reducers.load(path), grid())
    assert list(tmp_path.iterdir()) == [path]


def test_save_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real.pt", tmp_path / "latest.pt"
    real.touch(0o640)
    link.symlink_to(real)
    reducers.save(grid(), str(link))
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert torch.equal(reducers.load(real), grid())
    reducers.save(grid(), os.devnull)
    with pytest.raises(FileNotFoundError, match="missing"):
        reducers.save(grid(), tmp_path / "missing" / "model.pt")


@pytest.mark.parametrize("function", [reducers.dumps, saved, reducers.deepcopy])
def test_an_unpicklable_attribute_is_named(function):
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].weight = nn.Parameter(Shell(grid()))
    model[0].weight.meta = {"owner": model, "handles": [1, threading.Lock()]}
    with pytest.raises(TypeError) as error:
        function(model)
    path = "Sequential._modules['0']._parameters['weight'].meta['handles'][1]"
    assert str(error.value).startswith(f"{path} (a lock) cannot be ")


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("weights_only", [True, False])
def test_a_file_cut_anywhere_is_called_truncated(is_zip, weights_only):
    whole = saved({"w": grid()}, _use_new_zipfile_serialization=is_zip).getvalue()
    try:
        torch.load(io.BytesIO(whole), weights_only=weights_only)
    except pickle.UnpicklingError:
        pytest.skip("this torch refuses the whole file too")
    for length in [*range(0, len(whole), 7), len(whole) - 1]:
        with pytest.raises(pickle.UnpicklingError, match="is truncated"):
            reducers.load(io.BytesIO(whole[:length]), weights_only=weights_only)


def test_truncation_names_the_file_and_other_errors_pass_through(tmp_path):
    path = tmp_path / "cut.pt"
    path.write_bytes(saved(grid()).getvalue()[:200])
    for stock_error in (RuntimeError, OSError):
        with pytest.raises(stock_error, match=r"cut\.pt is truncated"):
            reducers.load(path)
    with pytest.raises(FileNotFoundError):
        reducers.load(tmp_path / "absent.pt")
    with pytest.raises(pickle.UnpicklingError, match="is truncated"):
        reducers.loads(reducers.dumps(grid())[:-9])
