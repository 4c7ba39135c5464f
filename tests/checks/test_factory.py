"""A factory is held to the bits that it stores, and its error is not its own excuse."""

import pytest
import torch

from broken.metadata import ScaleHasAHighFloor
from formats import Coded
from lab import judged, statuses
from on_bases import Packed, RowScaled, Stochastic, TensorScaled, scale_of
from subclass_lab import SubclassInfo

CHECK = "metadata.factory-uses-its-bits[dtype=float32]"


def encoding(codes_of, scales_of=lambda dense: scale_of(dense, -1)):
    def encode(dense):
        scales = scales_of(dense)
        return {"codes": codes_of(dense / scales), "scales": scales}

    decode = staticmethod(lambda codes, scales: codes.float() * scales)
    return type("Format", (RowScaled,), {"encode": staticmethod(encode), "decode": decode})


def int8(scaled):
    return scaled.round().clamp(-127, 127).to(torch.int8)


def two_of_four(scaled):
    return int8(scaled * (torch.arange(scaled.shape[-1]) % 2))


SOUND = {
    "a scale for each row": RowScaled,
    "one scale": TensorScaled,
    "random rounding": Stochastic,
    "packed": Packed,
    "four bits in a byte": encoding(int8, lambda dense: scale_of(dense, -1, 7)),
    "e4m3": encoding(lambda x: x.to(torch.float8_e4m3fn)),
    "e5m2": encoding(lambda x: x.to(torch.float8_e5m2)),
    "a fixed scale": encoding(int8, lambda dense: torch.tensor(1 / 64)),
    "no sign": encoding(lambda x: int8(x.clamp(min=0))),
    "pruned": encoding(two_of_four),
}
LOSES_ITS_ZERO_POINT = encoding(lambda x: int8(x - x.mean(-1, keepdim=True)))
BROKEN = {
    "small values": ScaleHasAHighFloor,
    "values near 1": LOSES_ITS_ZERO_POINT,
    "values around -3": encoding(int8, lambda dense: dense.amax(-1, keepdim=True).abs() / 127),
    "bits that its codes use": encoding(int8, lambda dense: dense.abs().sum() / 127),
    "an outlier": encoding(lambda x: x.round().long().to(torch.int8), lambda _: torch.tensor(0.04)),
}


@pytest.mark.parametrize("name", SOUND)
def test_an_honest_format_passes(name):
    assert statuses(SOUND[name], CHECK) == {"pass"}


@pytest.mark.parametrize("name", BROKEN)
def test_a_format_that_wastes_its_bits_fails(name):
    [result] = judged(BROKEN[name], CHECK)
    assert result.status == "fail"
    assert any(
        name.replace("an outlier", "one value of") in m for m in (result.message, *result.also)
    )


def test_a_scale_of_zero_is_named():
    class Bare(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls, dense):
            self = torch.Tensor._make_wrapper_subclass(cls, dense.shape, dtype=dense.dtype)
            self.scales = dense.abs().amax(-1, keepdim=True) / 448
            self.codes = (dense / self.scales).to(torch.float8_e4m3fn)
            return self

        def dequantize(self):
            return self.codes.float() * self.scales

        @classmethod
        def __torch_dispatch__(cls, *call, **options):
            return NotImplemented

    [result] = judged(Bare, CHECK)
    assert "a row of zeros, it holds NaN" in result.message
    assert "a scale of zero" in result.also[0]


def test_a_bad_factory_lends_no_tolerance_to_other_cells():
    [result] = judged(LOSES_ITS_ZERO_POINT, "aliasing.in-place-lands[as_param=False,*=fill]")
    assert (result.status, result.cause) == ("skip", CHECK.partition("[")[0])


def test_a_declared_tolerance_widens_the_bound_and_no_more():
    def declaring(rtol):
        return SubclassInfo("floor", from_dense=ScaleHasAHighFloor, rtol=rtol)

    assert statuses(declaring(0.01), CHECK) == {"fail"}
    assert statuses(declaring(0.2), CHECK) == {"pass"}


def test_it_does_not_apply_to_full_width():
    [result] = judged(Coded, CHECK)
    assert (result.status, result.cause) == ("skip", None)
