"""Find the subject's own line in a stack."""

import linecache
import os
import sysconfig
from collections.abc import Collection
from pathlib import Path

from subclass_lab._process import Frame, Stack

_PACKAGE = Path(__file__).parent
_SITE_FOLDERS = ("site-packages", "dist-packages")


def _is_users(file: str) -> bool:
    path = Path(file)
    if path.is_relative_to(_PACKAGE):
        return path.parent.name == "zoo"
    if any(folder in path.parts for folder in _SITE_FOLDERS):
        return "torch" not in path.parts
    return not file.startswith("<frozen") and not path.is_relative_to(sysconfig.get_path("stdlib"))


def user_frame(stack: Stack, class_files: Collection[str] = ()) -> Frame | None:
    """The innermost frame in the subject's own files, or failing that in any user's file."""
    called_by_lab = []
    for frame in stack:
        if Path(frame.file).is_relative_to(_PACKAGE / "runner"):
            break  # above it are the lab's own callers
        called_by_lab.append(frame)
    own = [frame for frame in called_by_lab if frame.file in class_files]
    return next(iter(own or [frame for frame in called_by_lab if _is_users(frame.file)]), None)


def user_line(stack: Stack, class_files: Collection[str] = ()) -> str | None:
    frame = user_frame(stack, class_files)
    if frame is None:
        return None
    source = linecache.getline(frame.file, frame.line).strip()
    inside = Path(frame.file).is_relative_to(os.getcwd())
    return f"{os.path.relpath(frame.file) if inside else frame.file}:{frame.line}: {source}"
