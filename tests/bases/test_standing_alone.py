"""What authors ship needs torch, and nothing else of the lab or of its dependencies."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import subclass_lab

HELPERS = "dispatch files lookup operators own_stream shell"
ALLOWED = {"", "_script_forms", "user_files", "user_files.atomic", "_torch"}
ALLOWED |= {f"_torch.{name}" for name in HELPERS.split()}
TEST = """
import importlib.util, io, torch
from subclass_lab.bases import EncodedTensor

class Halves(EncodedTensor):
    encode = staticmethod(lambda dense: {"codes": (dense * 2).round()})
    decode = staticmethod(lambda codes: codes / 2)

def test_it():
    assert not any(map(importlib.util.find_spec, ["click", "numpy", "rich", "safetensors"]))
    x = Halves(torch.ones(2, 2))
    x[0].add_(1)
    torch.save(torch.empty_like(x).copy_(x), stream := io.BytesIO())
    assert torch.load(io.BytesIO(stream.getvalue())).tolist() == [[2, 2], [1, 1]]
"""


def test_importing_them_loads_only_what_is_allowed():
    code = "import sys, torch; old = {*sys.modules}; import subclass_lab.bases"
    code += "; print(*sys.modules.keys() - old)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages <= {"subclass_lab", "torch"} and "torch._dynamo" not in loaded
    ours = {name.partition(".")[2] for name in loaded if name.startswith("subclass_lab")}
    assert {name for name in ours if not name.startswith(("bases", "reducers"))} == ALLOWED


def with_its_dependencies(name):
    yield (found := importlib.metadata.distribution(name))
    for needed in map(Requirement, found.requires or ()):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            yield from with_its_dependencies(needed.name)


@pytest.mark.slow
def test_an_install_without_dependencies_runs_the_bases_and_leaves_pytest_whole(tmp_path):
    site = tmp_path / "site"
    shutil.copytree(Path(subclass_lab.__file__).parent, site / "subclass_lab")
    wanted = [*with_its_dependencies("torch"), *with_its_dependencies("pytest")]
    for found in [*wanted, importlib.metadata.distribution("subclass-lab")]:
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
    (tmp_path / "test_shipped.py").write_text(TEST)
    command = [sys.executable, "-S", "-m", "pytest", "test_shipped.py"]
    done = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": site}, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert b"subclass-lab" in done.stdout  # its plugin was loaded
