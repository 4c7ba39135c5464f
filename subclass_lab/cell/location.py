"""Find the subject's own line in a stack."""

import ast
import functools
import linecache
import os
import sysconfig
from pathlib import Path
from types import CodeType, FunctionType

from subclass_lab.processes import child
from subclass_lab.vocabulary.outcomes import Frame, Stack

_PACKAGE = Path(__file__).parents[1]
_SITE_FOLDERS = ("site-packages", "dist-packages")


def is_users(file: str) -> bool:
    path = Path(file)
    if path.is_relative_to(_PACKAGE):
        return path.parent.name == "zoo"
    if any(folder in path.parts for folder in _SITE_FOLDERS):
        return "torch" not in path.parts
    return not file.startswith("<frozen") and not path.is_relative_to(sysconfig.get_path("stdlib"))


def user_frame(stack: Stack, class_files: tuple[str, ...] = ()) -> Frame | None:
    """The innermost frame in the subject's own files, or failing that in any user's file."""
    called_by_lab = []
    for frame in stack:
        if frame.file == child.__file__:
            break  # a forked worker still has the frames of whoever started it
        called_by_lab.append(frame)
    own = [frame for frame in called_by_lab if frame.file.startswith(class_files)]
    return next(
        iter(
            own
            or sorted(
                (f for f in called_by_lab if is_users(f.file)), key=lambda f: f.file == "<string>"
            )
        ),
        None,
    )


def user_line(stack: Stack, class_files: tuple[str, ...] = ()) -> str | None:
    frame = user_frame(stack, class_files)
    if frame is None:
        return None
    source = linecache.getline(frame.file, frame.line).strip()
    return f"{within_its_package(frame.file)}:{frame.line}: {source}"


def first_line_of(function: FunctionType | None) -> Stack:
    return (first_line_in(function.__code__),) if function else ()


def first_line_in(code: CodeType) -> Frame:
    lines = [line for *_, line in code.co_lines() if line and line > code.co_firstlineno]
    first = Frame(code.co_filename, min(lines, default=code.co_firstlineno), code.co_name)
    return standing_for_its_function(first)


def definition_of(code: CodeType) -> Frame:
    first = first_line_in(code)
    return first._replace(line=_function_around(first)[1].start or first.line)


def standing_for_its_function(frame: Frame) -> Frame:
    """For a function of which any line may be wrong: its ``def``, unless it has just one line."""
    name, lines = _function_around(frame)
    is_vague = len(lines) > 2 and not name.startswith("__torch_")
    return frame._replace(line=lines.start) if is_vague else frame


def _function_around(frame: Frame) -> tuple[str, range]:
    around = [span for span in _functions_in(frame.file) if frame.line in span[1]]
    return max(around, key=lambda span: span[1].start, default=("__torch_", range(0)))


def short_path(file: str) -> str:
    return os.path.relpath(file) if Path(file).is_relative_to(os.getcwd()) else file


def is_labs(file: str) -> bool:
    return Path(file).is_relative_to(_PACKAGE)


def within_its_package(file: str) -> str:
    """Relative to the project, or else without the folder that its package lies in."""
    path, parts = Path(file), Path(file).parts
    inside = [index + 1 for index, part in enumerate(parts) if part in _SITE_FOLDERS]
    if inside:
        return "/".join(parts[inside[-1] :])
    if not path.is_absolute() or path.is_relative_to(os.getcwd()):
        return short_path(file)
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    return path.relative_to(root).as_posix()


def function_of(frame: Frame) -> str:
    """``file:line`` of the function around a frame. A dispatcher holds many, so there, its own."""
    name, lines = _function_around(frame)
    line = frame.line if name.startswith("__torch_") else lines.start
    return f"{within_its_package(frame.file)}:{line}"


@functools.lru_cache(maxsize=64)
def _functions_in(file: str) -> list[tuple[str, range]]:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:  # a notebook's cell may hold magics
        return []
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    return [(node.name, range(node.lineno, (node.end_lineno or 0) + 1)) for node in functions]


def at_user_line(stack: Stack) -> str:
    """The ending for an error message: where in the user's code it happened, if anywhere."""
    line = user_line(stack)
    return f"\n  at {line}" if line else ""
