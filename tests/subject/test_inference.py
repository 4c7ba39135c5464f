import pytest
import torch
from expecttest import assert_expected_inline

from broken.serialization import ForgetsTags
from lab import judged, statuses
from sound import Labelled, Measured
from subclass_lab import SubclassInfo, zoo
from subclass_lab.results import LabError
from subclass_lab.subject.building import build_subject


def build(given):
    return build_subject(given, "cpu", 0)


def refusal(given):
    with pytest.raises(LabError) as error:
        build(given)
    return "\n".join(line for line in str(error.value).splitlines() if not line.startswith("  at "))


def test_a_constructor_and_own_storage():
    assert build(Labelled).notes == ["built with Labelled(dense)", "read with its own storage"]


def test_a_classmethod_and_a_lossy_value():
    subject = build(zoo.QuantizedTensor)
    assert subject.notes[0] == "built with QuantizedTensor.from_dense(dense)"
    assert (subject.is_lossy, subject.autograd) == (True, "leaf")  # it takes a gradient step
    assert not subject.info.closed_under_ops


def test_the_shape_is_probed_and_the_reference_is_the_decoded_value():
    subject = build(zoo.DiagTensorBelow)
    assert (subject.recipe.shape, subject.shape) == ((4,), (4, 4))


def test_the_dtype_is_probed():
    def indices(dense):
        assert dense.dtype is torch.int64
        return Labelled(dense)

    subject = build(indices)
    assert (subject.dtype, subject.autograd, subject.info.name) == (torch.int64, "none", "Labelled")


def test_a_reader_must_return_a_plain_tensor():
    class Stubborn(Measured):
        def to_dense(self):
            return self

    assert build(Stubborn).notes[1] == "read with plain.copy_(x)"


def test_a_class_that_needs_more_gets_a_template():
    class Pair(Measured):
        def __init__(self, first, second):
            raise AssertionError

    message = refusal(Pair).replace("test_a_class_that_needs_more_gets_a_template.<locals>.", "")
    assert_expected_inline(
        message,
        """\
cannot check Pair:
Pair(dense) raised on torch.float32 (4, 6): TypeError: Pair.__init__() missing 1 required positional argument: 'second'

Name an instance of it as the target, or a model or state dict that holds one.
Or say how to build and read it, and name INFO:

    INFO = SubclassInfo(
        'Pair',
        from_dense=lambda dense: Pair(dense, second=...),  # a plain tensor to an instance
        # to_dense=lambda x: ...,  and back, if the lab finds no way
        # shapes=[(32, 64)],  if it accepts only some
        # convert=lambda model: ...,  in place of from_dense, if its users convert a model
    )""",
    )


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (lambda dense: 1 / 0, "raised on torch.float32 (4, 6): ZeroDivisionError"),
        (lambda dense: "text", "returned a str, not a Tensor"),
        (lambda dense: dense, "returned a plain tensor"),
        (lambda dense: Labelled(dense.to("meta")), "no way to read its value"),
        (SubclassInfo("x", from_dense=Measured, to_dense=lambda x: x), "not a plain tensor"),
        (SubclassInfo("x", from_dense=Measured, use=lambda x: x.nothing), "use raised"),
    ],
)
def test_a_broken_factory_is_named(given, cause):
    assert cause in refusal(given)


def test_use_shows_what_the_state_does_not():
    scale_by_id = {}

    def from_dense(dense):
        x = Measured(dense)
        scale_by_id[id(x)] = x
        return x

    info = SubclassInfo("x", from_dense=from_dense, use=lambda x: id(x) in scale_by_id)
    [result] = judged(info, "copy.deepcopy-equal[as_param=False,reducer=lab]")
    assert result.message == "the result of use of the copy: expected True, got False"


def test_ignore_silences_a_path():
    info = SubclassInfo("x", from_dense=ForgetsTags, ignore=["tags"])
    assert statuses(info, "serialization.pickle-round-trip") == {"pass"}


class Bookkeeping(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        if isinstance(args[0], cls) and args[0].labels:
            args[0].labels.setdefault("calls", []).append(func.__name__)
        return super().call(func, types, args, kwargs)


def test_a_call_log_is_no_change():
    assert statuses(Bookkeeping, "source-untouched", "serialization.pickle-round-trip") == {"pass"}
