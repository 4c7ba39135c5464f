import pytest

from lab import cells
from subclass_lab.results import LabError
from subclass_lab.runner.selection import Selection


def test_selectors():
    text = "hooks , copy.clone-equal[as_param=True, reducer=lab],"
    chosen = cells(*Selection.of(text, None, None).only, skip=["hooks.*a*", "hooks.*o*"])
    assert "copy.clone-equal[as_param=True,reducer=lab]" in [cell.id for cell in chosen]
    assert sum(cell.area == "copy" for cell in chosen) == 1


@pytest.mark.parametrize(
    ("only", "skip", "message"),
    [
        (["serialisation"], [], "did you mean 'serialization'"),
        ([], ["Cache"], "did you mean 'cache'"),
        (["deepcopy_equal"], [], "did you mean 'copy.deepcopy-equal'"),
        (["copy"], ["copy"], "nothing to run"),
    ],
)
def test_bad_selectors(only, skip, message):
    with pytest.raises(LabError, match=message):
        cells(*only, skip=skip)
