"""``init``: write a test file for a target."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from subclass_lab.results import LabError
from subclass_lab.runner.executors import IMPORT_SECONDS, WorkerExecutor, setup_call
from subclass_lab.runner.plan import plan_for_names
from subclass_lab.user_files import access
from subclass_lab.vocabulary.cells import Settings
from subclass_lab.vocabulary.profiles import InfoSource

_TEST = """
@parametrize_with_checks(SUBJECTS)
def test_subclass(case):
    case.run()
"""


def write_test_file(target: str, output: Path | None) -> tuple[Path, list[str]]:
    """The file, and the subjects whose info is left for the user to fill in."""
    if output:
        _refuse_to_overwrite(output)
    settings, sources = Settings(), list[InfoSource]()
    for found in plan_for_names([target], None, settings).targets:
        assert found.address
        with contextlib.closing(WorkerExecutor(found.address, settings)) as executor:
            worker, doing = executor.start(), f"building {executor.name}"
            source = setup_call(worker, doing, "info_source", timeout=IMPORT_SECONDS)
        is_new = all(source.info != other.info for other in sources)  # a model has several kinds
        if is_new and (source.is_complete or not found.address.optional):
            sources.append(source)
    if not sources:
        raise LabError(f"no class in {target} can be built alone; name one, as in module:name")
    folder = Path("tests") if Path("tests").is_dir() else Path()
    stem = sources[0].name if len(sources) == 1 else Path(target).stem
    path = output or folder / f"test_{_snake_case(stem)}_lab.py"
    _refuse_to_overwrite(path)
    access.make_directory(path.parent)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(_text(sources, path.resolve().parent))
    except OSError as error:
        raise LabError(f"cannot write {path}: {error.strerror}") from None
    return path, [source.name for source in sources if not source.is_complete]


def _refuse_to_overwrite(path: Path) -> None:
    if os.path.lexists(path):
        raise LabError(f"{path} exists, and is left as it is; choose another file with --output")


def _snake_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
    return "_".join(re.findall(r"[a-z0-9]+", words)) or "subclass"


def _text(sources: Sequence[InfoSource], folder: Path) -> str:
    parts = []
    if roots := dict.fromkeys(source.root for source in sources if source.root):
        relative = [Path(os.path.relpath(root, folder)).as_posix() for root in roots]
        parts.append("import sys\nfrom pathlib import Path")
        parts.append(
            "# Not needed once that code is installed.\n"
            + "\n".join(f"sys.path.insert(0, str(Path(__file__).parent / {r!r}))" for r in relative)
        )
    has_info = any(source.info.startswith("SubclassInfo(") for source in sources)
    ours = f"from subclass_lab import {'SubclassInfo, ' * has_info}parametrize_with_checks"
    imports = dict.fromkeys(line for source in sources for line in source.imports)
    parts.append("\n".join([*imports, ours]))
    infos = "".join(f"    {line}\n" for s in sources for line in f"{s.info},".split("\n"))
    return "\n\n".join([*parts, f"SUBJECTS = [\n{infos}]", _TEST])
