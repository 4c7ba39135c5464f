"""The file in which a specimen gets to workers and scripts."""

import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

from subclass_lab.cell.thrown import described
from subclass_lab.results import LabError
from subclass_lab.subject.replicas import CannotCopy, pickled
from subclass_lab.subject.specimen import Specimen
from subclass_lab.vocabulary.address import ImportCode, roots_for


def save(member: Any, folder: str | None) -> str | None:
    """None if it is no specimen, or if another process could not load it."""
    if not (folder and isinstance(member, Specimen)):
        return None
    try:
        data, modules = pickled(member)
    except CannotCopy:
        return None
    if modules & {"__main__", "__mp_main__"}:
        return None
    path = Path(folder, f"specimen-{uuid.uuid4().hex[:8]}.pickle")
    path.write_bytes(data)
    path.with_suffix(".roots").write_text("\n".join(roots_for(modules)), encoding="utf-8")
    return str(path)


def _roots_of(path: str) -> list[str]:
    return Path(path).with_suffix(".roots").read_text(encoding="utf-8").splitlines()


def load(path: str) -> Specimen:
    sys.path[:0] = [root for root in _roots_of(path) if root not in sys.path]
    try:
        return pickle.loads(Path(path).read_bytes())
    except Exception as error:
        raise LabError(f"loading its copy raised {described(error)}") from None


def import_code(path: str) -> ImportCode:
    loading = f"pickle.loads(Path({path!r}).read_bytes())"
    statement = "import pickle\nimport sys\nfrom pathlib import Path\n\n"
    statement += f"sys.path += {_roots_of(path)!r}\nSPECIMEN = {loading}"
    return ImportCode("SPECIMEN", statement, "SPECIMEN")
