"""``init``: write a test file for a target."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from subclass_lab import _files
from subclass_lab.results import LabError
from subclass_lab.runner.cells import Settings, Starter
from subclass_lab.runner.entries import survey
from subclass_lab.runner.executors import WorkerExecutor

_TEST = """
@parametrize_with_checks(SUBJECTS)
def test_subclass(case):
    case.run()
"""


def write_test_file(target: str, output: Path | None) -> tuple[Path, list[str]]:
    """The file, and the subjects whose info is left for the user to fill in."""
    if output:
        _refuse_to_overwrite(output)
    settings, starters = Settings(), []
    for entry in survey([target], ["copy"], [], settings).entries:
        assert entry.address
        with contextlib.closing(WorkerExecutor(entry.address, settings)) as executor:
            starter = executor.starter()
        if starter.is_complete or not entry.address.optional:
            starters.append(starter)
    if not starters:
        raise LabError(f"no class in {target} can be built alone; name one, as in module:name")
    folder = Path("tests") if Path("tests").is_dir() else Path()
    stem = starters[0].name if len(starters) == 1 else Path(target).stem
    path = output or folder / f"test_{_snake_case(stem)}_lab.py"
    _refuse_to_overwrite(path)
    _files.make_directory(path.parent)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_text(starters, path.resolve().parent))
    except OSError as error:
        raise LabError(f"cannot write {path}: {error.strerror}") from None
    return path, [starter.name for starter in starters if not starter.is_complete]


def _refuse_to_overwrite(path: Path) -> None:
    if os.path.lexists(path):
        raise LabError(f"{path} exists, and is left as it is; choose another file with --output")


def _snake_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
    return "_".join(re.findall(r"[a-z0-9]+", words)) or "subclass"


def _text(starters: Sequence[Starter], folder: Path) -> str:
    parts = []
    if roots := dict.fromkeys(starter.root for starter in starters if starter.root):
        relative = [Path(os.path.relpath(root, folder)).as_posix() for root in roots]
        parts.append("import sys\nfrom pathlib import Path")
        parts.append(
            "# Not needed once that code is installed.\n"
            + "\n".join(f"sys.path.insert(0, str(Path(__file__).parent / {r!r}))" for r in relative)
        )
    has_info = any(starter.info.startswith("SubclassInfo(") for starter in starters)
    ours = f"from subclass_lab import {'SubclassInfo, ' * has_info}parametrize_with_checks"
    imports = dict.fromkeys(line for starter in starters for line in starter.imports)
    parts.append("\n".join([*imports, ours]))
    infos = "".join(f"    {line}\n" for s in starters for line in f"{s.info},".split("\n"))
    return "\n\n".join([*parts, f"SUBJECTS = [\n{infos}]", _TEST])
