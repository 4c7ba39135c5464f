"""Where a method of the class's own runs, since it may write files and print."""

import contextlib
import io
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def in_an_empty_folder() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory(prefix="lab-") as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        yield
