import sys
import textwrap

import pytest

from subclass_lab.results import LabError
from subclass_lab.subject import targets

SOURCE = """
    import torch
    from sound import Measured
    from subclass_lab import SubclassInfo

    class Own(Measured): pass
    class Described(Measured): pass
    INFO = SubclassInfo("described", from_dense=lambda dense: Described(dense))
    BOTH = {"first": Own, "rest": [INFO]}
    NONE = []
    NUMBER = 3
    INSTANCE = torch.ones(1)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "a folder" / "pkg").mkdir(parents=True)
    files = {
        "mine.py": SOURCE,
        "empty.py": "",
        "raises.py": "raise KeyError('boom')",
        "exits.py": "import sys; sys.exit(0)",
        "needs.py": "import not_installed",
        "syntax.py": "def (",
        "a folder/copy.py": SOURCE,
        "a folder/pkg/__init__.py": "",
        "a folder/pkg/base.py": SOURCE,
        "a folder/pkg/leaf.py": "from .base import Own",
    }
    for name, source in files.items():
        (tmp_path / name).write_text(textwrap.dedent(source))
    yield
    for name in ("mine", "empty", "copy_", "pkg", "pkg.base", "pkg.leaf"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("mine:Own", ["Own"]),
        ("mine.py:INFO", ["described"]),
        ("mine:BOTH", ["Own", "described"]),
        ("mine", ["described", "Own"]),
        ("./mine.py", ["described", "Own"]),
        ("a folder/copy.py:Own", ["Own"]),
        ("a folder/pkg/leaf.py:Own", ["Own"]),
        ("subclass_lab.zoo:SparseTensor", ["sparse_tensor"]),
    ],
)
def test_targets(target, names):
    loaded = [targets.load(address) for address in targets.resolve(target)]
    assert [getattr(x, "__name__", None) or x.name for x in loaded] == names


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("nowhere:X", "there is no module named 'nowhere'"),
        ("nowhere.py:X", "there is no file nowhere.py"),
        ("mine:Onw", "mine has no name 'Onw'; did you mean 'Own'?"),
        ("mine:", "is not a target"),
        ("raises", "importing raises raised KeyError: 'boom'\n  at raises.py:1: raise"),
        ("exits.py", "importing exits raised SystemExit"),
        ("needs", "importing needs raised ModuleNotFoundError: No module named 'not_installed'"),
        ("syntax.py", "SyntaxError: invalid syntax (syntax.py, line 1)"),
        ("empty.py", "defines no torch.Tensor subclass"),
        ("mine:NONE", "mine:NONE is empty"),
        ("mine:NUMBER", "mine:NUMBER is of type int; expected"),
        ("mine:INSTANCE", "is a plain tensor"),
        ("pathlib:Path", "is the class Path, not a torch.Tensor subclass"),
    ],
)
def test_bad_targets(target, message):
    with pytest.raises(LabError) as error:
        targets.resolve(target)
    assert message in str(error.value)
