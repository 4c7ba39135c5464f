import torch
from torch.nn import functional as F

import tabled
from broken.registry import caught_by
from tabled import Tabled, aten, dense, require, with_handler


def slices_the_last_dimension_as_rows(x, dim=0, start=None, end=None, step=1):
    require(dim < 1 and not x.turned)
    return x.with_parts(lambda part: part[start:end:step])


@caught_by("agrees-with-plain[handler=aten.slice.Tensor]")
@with_handler(aten.slice.Tensor, slices_the_last_dimension_as_rows)
class ForgetsNegativeDimensions(Tabled):
    pass


def looks_up_stored_rows(weight, indices, *rest):
    return dense(weight.with_parts(torch.detach, turned=False))[indices]


@caught_by("agrees-with-plain[handler=aten.embedding.default]")
@with_handler(aten.embedding.default, looks_up_stored_rows)
class ForgetsThatItIsTurned(Tabled):
    pass


def linear_without_the_shift(input, weight, bias=None):
    require(isinstance(weight, Tabled) and not weight.turned)
    return tabled.linear(input, weight.codes * weight.scale, bias)


@caught_by("agrees-with-plain[handler=F.linear]")
@with_handler(F.linear, linear_without_the_shift)
class ForgetsTheShift(Tabled):
    pass


def linear_by_position(*args, **kwargs):
    return tabled.linear(*args)


@caught_by("agrees-with-plain[handler=F.linear]")
@with_handler(F.linear, linear_by_position)
class DropsABiasByKeyword(Tabled):
    pass


def linear_in_the_default_dtype(input, weight, bias=None):
    result = tabled.linear(input, weight, bias)
    return result + torch.zeros(1) if result.dtype is torch.float32 else result


@caught_by("agrees-with-plain[handler=F.linear]")
@with_handler(F.linear, linear_in_the_default_dtype)
class FollowsTheDefaultDtype(Tabled):
    pass


def copies_the_parts_that_it_has(target, source, non_blocking=False):
    if not all(isinstance(x, Tabled) and not x.turned for x in (target, source)):
        return tabled.copy_(target, source)
    require(target.shift is None or source.shift is not None)
    for name in ("codes", "scale", "shift")[: 2 if target.shift is None else 3]:
        getattr(target, name).copy_(getattr(source, name))
    return target


@caught_by("agrees-with-plain[handler=aten.copy_.default]")
@with_handler(aten.copy_.default, copies_the_parts_that_it_has)
class CopiesFromAnotherConfiguration(Tabled):
    pass


def rows_that_round_no_inputs(x, *args):
    return tabled.rows(x, *args).with_parts(torch.detach, rounds_inputs=False)


@caught_by("agrees-with-plain[handler=aten.slice.Tensor]")
@with_handler(aten.slice.Tensor, rows_that_round_no_inputs)
class SlicesLoseAnOption(Tabled):
    pass


def kernel(name, fake):
    @torch.library.custom_op(f"lab_tests::{name}", mutates_args=())
    def product(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return input @ weight.t()

    product.register_fake(fake)

    def linear(input, weight, bias=None):
        require(bias is None and isinstance(weight, Tabled))
        return product(dense(input), dense(weight))

    return linear


@with_handler(F.linear, kernel("sound", lambda x, w: x.new_empty(*x.shape[:-1], len(w))))
class WithAKernel(Tabled):
    """Sound: it calls a custom operator."""


@caught_by("custom-operators-pass-opcheck")
@with_handler(F.linear, kernel("broken", lambda x, w: x.new_empty(len(x), len(w))))
class FakeKernelKnowsOnlyMatrices(WithAKernel):
    pass


@caught_by("factory-takes-its-options")
class TripsOverTwoOptions(Tabled):
    @classmethod
    def from_dense(cls, dense, shifted=False, rounds_inputs=False):
        if shifted and rounds_inputs:
            return dense.shift
        return super().from_dense(dense, shifted, rounds_inputs)
