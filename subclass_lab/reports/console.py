"""What the terminal pages share."""

import io
import os
import sys
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from subclass_lab.vocabulary.words import printable

_WIDTH_IN_LOGS = 120


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader such as ``head`` has seen enough. That does not change the exit status."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def open_console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # for a terminal that is not UTF-8
    console = _Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, _WIDTH_IN_LOGS)
    return console


def text(content: str, style: str = "") -> Text:
    """Never markup: class names and messages are the user's."""
    return Text(printable(content), style)


def labelled(rows: Iterable[tuple[str, str]], indent: int = 2) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, content in rows:
        table.add_row(text(label), text(content))
    return Padding(table, (0, 0, 0, indent), expand=False)


def show(console: Console, renderable: RenderableType) -> None:
    """Print without the trailing blanks that rich pads cells with."""
    for segments in console.render_lines(renderable, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)
