"""Replace a file in one step."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the path to write to. An older file stays whole until the block has ended well."""
    if path.exists() and not path.is_file():
        yield path  # a device or a pipe has nothing to keep
        return
    target = Path(os.path.realpath(path))  # write through a symlink, as torch.save does
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(path.parent))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    can_rename = os.access(target.parent, os.W_OK)
    # A folder, because torch names the archive inside the file after the file.
    with tempfile.TemporaryDirectory(
        prefix=".", dir=target.parent if can_rename else None
    ) as folder:
        draft = Path(folder, path.name)
        yield draft
        if not can_rename:
            shutil.copyfile(draft, target)
            return
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
