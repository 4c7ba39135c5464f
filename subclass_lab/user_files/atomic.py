"""Replace a file so that a failure leaves the old one whole, and its holders see the new one."""

import contextlib
import errno
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_CHUNK = 2**20


@contextlib.contextmanager
def replacing(path: Path, updates_handles: bool = True) -> Iterator[Path]:
    """Yields the path to write to. An older file is not touched until the block has ended well.

    The draft is then renamed, which is one step. Where that would leave a link or an open handle
    with the old data, or change the owner, it is copied over the old file instead.
    """
    if path.exists() and not path.is_file():
        yield path  # a device or a pipe has nothing to keep
        return
    target = Path(os.path.realpath(path))  # write through a symlink, as torch.save does
    is_new = not path.exists()
    if is_new and not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(path.parent))
    if not os.access(target.parent if is_new else path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    # /dev/fd/N may lead to a file that has no name.
    is_beside = is_new or (target.exists() and os.access(target.parent, os.W_OK))
    home = target.parent if is_beside else None
    # A folder, because torch names the archive inside the file after the file.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=home) as folder:
        draft = Path(folder, path.name)
        yield draft
        if not path.exists():
            os.replace(draft, target)
            return
        is_held = path.stat().st_nlink != 1 or (updates_handles and _is_open(target))
        if is_held or not is_beside or not _took_its_place(draft, target):
            _copy_over(draft, path)


def _is_open(file: Path) -> bool:
    """In this process, or on Linux in any that it can see. A mapping alone does not count."""
    status = file.stat()
    for descriptor in glob.glob("[0-9]*", root_dir="/dev/fd"):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(int(descriptor)), status):
                return True
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == str(file):
                return True
    return False


def _took_its_place(draft: Path, target: Path) -> bool:
    """False for another user's file, or for one that is a mount point."""
    old, new = target.stat(), draft.stat()
    try:
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.chown(draft, old.st_uid, old.st_gid)
        shutil.copystat(target, draft)  # its mode and access lists
        os.utime(draft)
        os.replace(draft, target)
    except OSError:
        return False
    return True


def _copy_over(draft: Path, path: Path) -> None:
    """The part past the old end goes first, so that a full disk is met before any loss."""
    old_size, new_size = path.stat().st_size, draft.stat().st_size
    overlap = min(old_size, new_size)
    with (
        draft.open("rb") as new,
        path.open("r+b", buffering=0) as file,
        tempfile.TemporaryFile(dir=draft.parent, buffering=0) as backup,
    ):
        _transfer(file, backup, 0, overlap)
        with contextlib.ExitStack() as undo:
            undo.callback(file.truncate, old_size)
            _transfer(new, file, overlap, new_size)
            undo.callback(_transfer, backup, file, 0, overlap)
            _transfer(new, file, 0, overlap)
            file.truncate(new_size)
            undo.pop_all()


def _transfer(source: BinaryIO, destination: BinaryIO, start: int, end: int) -> None:
    destination.seek(start)
    while start < end:
        source.seek(start)  # an unbuffered write may take only a part
        if not (chunk := source.read(min(_CHUNK, end - start))):
            raise OSError(errno.EIO, "the file shrank while it was being saved")
        start += destination.write(chunk)
