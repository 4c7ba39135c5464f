"""Seeded programs of views, writes and saves, against a plain tensor and the class's own decode."""

import io
import random

import awkward_formats as awkward
import pytest
import torch
from torch.nn import functional as F

from on_bases import Packed, RowScaled, TensorScaled, Tiled
from subclass_lab import reducers
from subclass_lab.bases._encoded import rows

# Each with how far it may round, as a share of the largest value; and in absolute terms.
FORMATS = {
    awkward.Outliers: (1 / 127, 0),
    awkward.Repeats: (0, 0),
    awkward.ByPeak: (0, 0),
    awkward.Narrowest: (0, 1 / 16),
    awkward.DeclaredNarrowest: (0, 1 / 16),
    awkward.Codebook: (1 / 64, 0),
    awkward.DeclaredCodebook: (1 / 64, 0),
    awkward.undeclared(Tiled): (1 / 127, 0),
    RowScaled: (1 / 127, 0),
    TensorScaled: (1 / 127, 0),
    Packed: (2 / 15, 0),
    Tiled: (1 / 127, 0),
}
VIEWS = [
    "x", "x[3]", "x[2:6]", "x[1:]", "x[::3]", "x[:, 8:]", "x[:, 5]", "x.t()", "x[1:7].t()",
    "x.view(-1)[20:70]", "x[2, 3]", "x.view(4, 2, 16)[1:3]", "x.diagonal()", "x[4:4]",
]  # fmt: skip
WRITES = [
    "v.add_(p, alpha=1e-3)", "v.add_(p)", "v.mul_(0.99)", "v.mul_(p > 0)", "v.zero_()", "v.neg_()",
    "v.copy_(p)", "v.fill_(70)", "v.clamp_(-0.5, 0.5)", "v.masked_fill_(p > 1, 0)", "v.copy_(w)",
    "v.add_(v)", "v.lerp_(p, 0.1)", "torch.mul(p, 2, out=v)", "torch._foreach_sub_([v], [w])",
]  # fmt: skip
READS = [
    "x[[6, 1, -1]]", "x[:, [3, 0]]", "x[[1, 2], [3, 4]]", "x[torch.arange(8) % 3 == 0]",
    "F.embedding(torch.tensor([[7, 0], [0, 2]]), x)", "x[2:].index_select(0, torch.tensor([5, 0]))",
    "x.index_select(1, torch.tensor([9]))", "F.linear(torch.eye(16), x, torch.zeros(8))",
    "torch.eye(8) @ x", "F.linear(torch.eye(16).view(4, 4, 16).transpose(0, 1), x)",
]  # fmt: skip


def value(x):
    """Without the base: all parts at once, and then the window."""
    if type(x) is torch.Tensor:
        return x
    wanted = {"shape": x.whole_shape} if "shape" in x.decode.__code__.co_varnames else {}
    whole = x.decode(**x.parts, **wanted).clone(memory_format=torch.contiguous_format)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def drawn(chooser):
    dense = torch.randn(8, 16)
    if chooser.random() < 0.5:
        dense[chooser.randrange(8), chooser.randrange(16)] = 60
    if chooser.random() < 0.5:
        dense[3:5] = dense[2]
    return dense


def through_a_file(state, chooser, path, cls):
    if chooser.random() < 0.5:
        reducers.save_safetensors(state, path)
        return reducers.load_safetensors(path, [cls])
    torch.save(state, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()))


@pytest.mark.parametrize("band", [2**17, 32], ids=["at once", "in bands"])
@pytest.mark.parametrize("cls", FORMATS, ids=lambda cls: cls.__name__)
def test_any_program(cls, band, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_LEAST_BAND", band)
    chooser, (share, least) = random.Random(f"{cls.__name__} {band}"), FORMATS[cls]
    for step in range(90):
        if step % 15 == 0:
            x, y = cls(drawn(chooser)), cls(drawn(chooser))
        view, write, read = map(chooser.choice, (VIEWS, WRITES, READS))
        plain, said = value(x), f"step {step}: v = {view}; {write}; {read}"
        peak = plain.abs().max()
        v, twin = (eval(view, {"x": one}) for one in (x, plain))
        w, p = eval(view, {"x": y}), torch.randn(twin.shape)
        assert v.to_dense().equal(twin) and value(v.clone()).equal(twin), said
        got, due = (eval(read, {"x": one, "F": F, "torch": torch}) for one in (x, plain))
        assert got.equal(due), said

        exec(write, {"torch": torch, "v": v, "p": p, "w": w})
        exec(write, {"torch": torch, "v": twin, "p": p, "w": value(w)})
        # Half a step of rounding, and a residue of half a step that the write may have doubled.
        allowed = 1.5 * (share * max(peak, plain.abs().max()) + least) + 1e-6
        assert (value(x) - plain).abs().max() <= allowed, said
        if step % 5 == 0:
            v.master = plain[2:4]
            loaded = through_a_file({"x": x, "v": v}, chooser, tmp_path / "file", cls)
            assert value(loaded["x"]).equal(value(x)) and value(loaded["v"]).equal(value(v)), said
            x = loaded["x"]
