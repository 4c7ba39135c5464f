"""Reading and writing the user's files, with errors that name the cause."""

import codecs
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from subclass_lab.results import LabError
from subclass_lab.user_files.atomic import replacing

_LOCK_SECONDS = 600


def read(path: Path, what: str, most_megabytes: int) -> str:
    """The text, in whichever Unicode encoding an editor or a shell saved it."""
    limit = most_megabytes * 2**20
    try:
        with path.open("rb") as file:
            # A pipe has no size to ask for.
            content = None if os.fstat(file.fileno()).st_size > limit else file.read(limit + 1)
    except OSError as error:
        raise LabError(f"cannot read the {what} {path}: {error.strerror}") from None
    if content is None or len(content) > limit:
        raise LabError(f"the {what} {path} is larger than the limit of {most_megabytes} MB")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise LabError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None


def too_new(path: Path, what: str, version: int, newest: int) -> LabError:
    said = f"{path} has {what} {version}, and this release reads up to {newest}"
    return LabError(f"{said}; upgrade subclass-lab")


def require_writable(path: Path, what: str = "report") -> None:
    """Refuse before the run what would fail after it."""
    if path.is_dir():
        raise LabError(f"cannot write the {what} to {path}: it is a directory")
    try:
        if path.is_file():
            path.open("a").close()
        elif not path.exists():
            # Not under its own name, which another run may be about to use.
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except FileNotFoundError:
        problem = "it cannot be created" if path.parent.is_dir() else "its directory does not exist"
        raise LabError(f"cannot write the {what} to {path}: {problem}") from None
    except OSError as error:
        raise LabError(f"cannot write the {what} to {path}: {error.strerror}") from None


def make_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LabError(f"cannot make the directory {path}: {error.strerror}") from None


@contextlib.contextmanager
def locked(path: Path, what: str) -> Iterator[None]:
    """Wait until no other run is updating the file. Its lock file is gone afterwards."""
    import filelock

    target = Path(os.path.realpath(path))
    home = target.parent if os.access(target.parent, os.W_OK) else tempfile.gettempdir()
    marker = Path(home, f".{target.name}.lock")
    try:
        lock = filelock.FileLock(marker).acquire(_LOCK_SECONDS)
    except filelock.Timeout:
        raise LabError(f"another run has kept the {what} {path} locked for too long") from None
    except OSError as error:
        raise LabError(f"cannot lock the {what} {path}: {error.strerror}") from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # on Windows, releasing it does that
                marker.unlink()


def write(path: Path, text: str, what: str = "report", updates_handles: bool = True) -> None:
    """An older file stays whole until the new one is."""
    content = text.encode("utf-8", "backslashreplace")
    try:
        with replacing(path, updates_handles) as draft, draft.open("wb") as file:
            file.write(content)
            file.flush()
            if draft.is_file():  # a pipe or a terminal cannot be synced
                os.fsync(file.fileno())
    except OSError as error:
        raise LabError(f"cannot write the {what} to {path}: {error.strerror}") from None
