"""No check cries wolf on a sound subclass."""

import pytest
import torch

from lab import cells, hosting, statuses
from sound import SOUND, Labelled
from subclass_lab import parametrize_with_checks
from subclass_lab.checks import CHECKS


@pytest.mark.slow
@parametrize_with_checks(SOUND, skip="ops.opinfo")  # the zoo's tests sweep the same families
def test_sound_subclass(case):
    assert case.run().status == "pass"


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
def test_check_explains_itself(check):
    assert check.rule.endswith(".")
    assert check.why
    assert check.fix


def test_cell_ids_are_unique():
    ids = [cell.id for cell in cells()]
    assert len(ids) == len(set(ids))


def test_round_trip_areas_run_under_both_reducers():
    for cell in cells("serialization", "copy", "cache"):
        assert cell.reducer in ("torch", "lab") or cell.of_torch, cell.id


def test_a_leaked_mode_does_not_reach_the_next_cell():
    class Leaky(SOUND[0]):
        def clone(self):
            torch.set_default_dtype(torch.float64)
            torch.set_grad_enabled(False)
            torch.overrides.BaseTorchFunctionMode().__enter__()
            torch.utils._python_dispatch.BaseTorchDispatchMode().__enter__()
            return super().clone()

    hosting(Leaky).run(*cells("copy.clone-equal[as_param=False,reducer=lab]"))
    assert torch.get_default_dtype() is torch.float32
    assert torch.is_grad_enabled()
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize(("name", "due"), [("_axes", {"pass"}), ("axes", {"fail"})])
def test_a_private_count_is_no_label_to_edit(name, due):
    class Counts(Labelled):
        def __init__(self, dense):
            super().__init__(dense)
            setattr(self, name, self.dim())

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            if isinstance(result, cls):
                setattr(result, name, result.dim())
            return result

    assert statuses(Counts, "metadata.operands-are-untouched") == due
