"""What import-linter cannot see, and the names that were released."""

import ast
import collections
import importlib
import itertools
import re
import tomllib
from pathlib import Path

import pytest

import subclass_lab
from subclass_lab.checks import AREAS, CHECKS

PACKAGE = Path(subclass_lab.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
PUBLIC = {
    "": "Report Result SubclassInfo check_subclass fuzz_subclass parametrize_with_checks "
    "parametrize_with_fuzzing register simulated_device watch",
    ".authoring": "Subject Twins check expect skip",
    ".bases": "AnnotatedTensor EncodedTensor ForwardingTensor WrapperTensor field",
    ".checks": "AREAS CHECKS Check",
    ".checks.metadata": "carried reported",
    ".cli": "main",
    ".info": "SubclassInfo",
    ".pytest_plugin": "parametrize_with_checks parametrize_with_fuzzing",
    ".reducers": "ForkingPickler Pickler ReducibleMixin copy deepcopy dumps load load_safetensors "
    "loads save save_safetensors",
    ".reducers.rebuild_v1": "",
    ".results": "Report Result",
    ".snapshot": "Difference Snapshot TooLarge attributes diff is_under shared_containers "
    "shared_memory take tensors_with_memory walk",
    ".zoo": "DiagTensorBelow LoggingTensor NonWrapperTensor QuantizedTensor SparseTensor "
    "StockParameter StockStorageTensor StockWrapper "
    "SubclassWithTensorFactory WrapperTensor WrapperTensorWithCustomSizes "
    "WrapperTensorWithCustomStrides register subclass_db",
}


@pytest.mark.parametrize("module", PUBLIC)
def test_released_names_stay(module):
    found = importlib.import_module(f"subclass_lab{module}")
    assert sorted(found.__all__) == PUBLIC[module].split()
    assert all(hasattr(found, name) for name in found.__all__)


def test_the_docs_list_exactly_the_public_modules():
    exporting = {
        "".join(f".{part}" for part in path.with_suffix("").parts if part != "__init__")
        for path in TREES
        if re.search(r"(?m)^__all__", (PACKAGE / path).read_text())
    }
    assert {module for module in exporting if "._" not in module} == set(PUBLIC)
    section = (
        (PACKAGE.parent / "docs/contributing.md").read_text().partition("## What is public")[2]
    )
    assert set(re.findall(r"(?m)^\| `subclass_lab([\w.]*)`", section)) == set(PUBLIC)


def test_no_two_classes_share_a_name():
    names = [n.name for tree in TREES.values() for n in tree.body if isinstance(n, ast.ClassDef)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


def test_no_string_names_a_higher_layer():
    config = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())
    layers = config["tool"]["importlinter"]["contracts"][0]["layers"]
    depth = {
        name: index for index, layer in enumerate(layers) for name in re.split(" [|:] ", layer)
    }
    upward = [
        (str(path), node.value)
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if (named := re.fullmatch(r"subclass_lab\.(\w+)[\w.:]*", node.value))
        if depth[named[1]] < depth.get(path.parts[0].removesuffix(".py"), -1)
    ]
    assert upward == []


def test_private_torch_calls_stay_in_one_package():
    def is_private(node):
        return isinstance(node, ast.Attribute) and re.match(
            r"torch\.(\w+\.)*_[a-zA-Z]", ast.unparse(node)
        )

    outside = {path: tree for path, tree in TREES.items() if path.parts[0] != "_torch"}
    assert [
        (str(p), ast.unparse(n)) for p, t in outside.items() for n in ast.walk(t) if is_private(n)
    ] == []


def test_few_private_modules_lie_at_the_top():
    assert len([path for path in PACKAGE.glob("_*.py") if not path.name.startswith("__")]) <= 4


def test_the_runner_and_the_diagnosis_branch_on_no_area_or_check():
    names = {*AREAS, *CHECKS}
    compared = [
        (str(path), ast.unparse(node))
        for path, tree in TREES.items()
        if path.parts[0] in ("runner", "diagnosis")
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare)
        if any(isinstance(part, ast.Constant) and part.value in names for part in ast.walk(node))
    ]
    assert compared == []


def test_each_broad_suppress_says_what_it_expects():
    bare = [
        (str(path), line)
        for path in TREES
        for above, line in itertools.pairwise((PACKAGE / path).read_text().splitlines())
        if re.search(r'^[^"]*suppress\(Exception', line) and not re.search('#|"""', above + line)
    ]
    assert bare == []
