"""Writing report files."""

import os
import shutil
import tempfile
from pathlib import Path

from subclass_lab.results import LabError


def require_writable(path: Path) -> None:
    """Refuse before the run what would fail after it."""
    if path.is_dir():
        raise LabError(f"cannot write the report to {path}: it is a directory")
    try:
        if path.is_file():
            path.open("a").close()
        elif not path.exists():
            path.touch()
            path.resolve().unlink()
    except FileNotFoundError:
        problem = (
            "its directory does not exist" if not path.parent.is_dir() else "it cannot be created"
        )
        raise LabError(f"cannot write the report to {path}: {problem}") from None
    except OSError as error:
        raise LabError(f"cannot write the report to {path}: {error.strerror}") from None


def write(path: Path, text: str) -> None:
    """An older report stays whole until the new one is."""
    try:
        target = path.resolve()
        if not path.is_file() or not os.access(target.parent, os.W_OK):
            path.write_text(text, encoding="utf-8")
            return
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            draft.write_text(text, encoding="utf-8")
            shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise LabError(f"cannot write the report to {path}: {error.strerror}") from None
