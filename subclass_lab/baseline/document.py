"""The baseline file.

Each entry keeps its own text, from the comment above it to its last key. tomlkit files that comment
under the table before, where sorting or dropping entries would part it from its subject.
"""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from subclass_lab.baseline import entries
from subclass_lab.baseline.entries import Entry
from subclass_lab.baseline.globs import Seen, require_few_patterns
from subclass_lab.results import LabError
from subclass_lab.user_files import access, toml

VERSION = 1
MOST_MEGABYTES = 5
_HEAD = f"""\
# Results that subclass-lab accepts. --update-baseline keeps your comments and reasons.
version = {VERSION}
"""
_SEEN_COMMENT = "# Generated: tells a check or an operator that is new from one that was lost.\n"
_STRING_OR_COMMENT = (
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{3,5}|"(?:[^"\\]|\\.)*+"' r"|'''.*?'{3,5}|'[^']*'|#[^\n]*"
)
_TOKEN = re.compile(rf"{_STRING_OR_COMMENT}|(?P<first>^[ \t]*\[)|[\[\]]", re.M | re.S)


@dataclass
class Baseline:
    path: Path
    entries: list[Entry] = field(default_factory=list)
    seen: Seen = field(default_factory=Seen)
    head: str = _HEAD
    tail: str = ""
    newline: str = "\n"

    def text(self) -> str:
        ordered = sorted(
            self.entries, key=lambda e: (e.table, e.subject, e.status or "", e.ids, e.text)
        )
        seen = f'{_SEEN_COMMENT}[catalogue]\nseen = "{self.seen}"'
        blocks = [self.head, *(b for e in ordered for b in (e.remarks, e.text)), seen, self.tail]
        text = "\n\n".join(block.strip("\n") for block in blocks if block.strip()) + "\n"
        return text.replace("\n", self.newline)


def load(path: Path, may_be_new: bool = False, update_flag: str = "--update-baseline") -> Baseline:
    if may_be_new:
        access.require_writable(path, "baseline")
    if not path.exists():
        if may_be_new:
            return Baseline(path)
        raise LabError(f"there is no baseline {path}; {update_flag} writes one")
    raw = access.read(path, "baseline", MOST_MEGABYTES)
    text = toml.tidied(raw)
    whole = toml.parse(text, path)
    if not whole:  # nothing accepted yet
        return Baseline(path, tail=text)
    _require_version(whole, path)
    toml.with_known_keys(dict.fromkeys(map(toml.plain_key, whole)), _TOP_KEYS, str(path))
    baseline = Baseline(path, newline="\r\n" if "\r\n" in raw else "\n")
    comments = ""
    for line, block, content in _blocks(text):
        body, following = _without_last_comments(block)
        if line == 0:
            if len(content) != 1:
                raise LabError(f"{path}: write each entry under a [[known]] line of its own")
            baseline.head = body
        else:
            _add(baseline, content, comments, body, f"{path}, line {line}")
        comments = following
    baseline.tail += comments
    try:
        require_few_patterns(g for entry in baseline.entries for g in entry.ids + entry.excepted)
    except ValueError as error:
        raise LabError(f"{path}: {error}") from None
    return baseline


_TOP_KEYS = ("version", *entries.KEYS, "catalogue")


def _require_version(whole: dict[str, Any], path: Path) -> None:
    version = {toml.plain_key(key): value for key, value in whole.items()}.get("version")
    if version is None:
        raise LabError(f"{path} is not a baseline: it does not start with version = {VERSION}")
    if type(version) is not int or version < 1:
        raise LabError(f"{path}: version must be a whole number from 1, got {version!r}")
    if version > VERSION:
        raise access.too_new(path, "format version", version, VERSION)


def _blocks(text: str) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """What precedes the first table, as line 0, and then each table with its line."""
    start = line = 0
    for end in (*_header_positions(text), len(text)):
        yield line, text[start:end], tomllib.loads(text[start:end])
        start, line = end, (line or 1) + text.count("\n", start, end)


def _header_positions(text: str) -> Iterator[int]:
    """In valid TOML: the brackets that open a line, outside any string or array."""
    depth = 0
    for token in _TOKEN.finditer(text):
        if token["first"] and not depth:
            yield token.start()
        depth += 1 if token["first"] else {"[": 1, "]": -1}.get(token[0], 0)


def _without_last_comments(block: str) -> tuple[str, str]:
    lines = block.splitlines(keepends=True)
    end = len(lines)
    while end and re.match(r"\s*(#|$)", lines[end - 1]) and not _ends_a_string(lines[end - 1]):
        end -= 1
    return "".join(lines[:end]), "".join(lines[end:])


def _ends_a_string(line: str) -> bool:
    return line.rstrip().endswith(('"""', "'''"))


def _add(baseline: Baseline, content: dict[str, Any], comments: str, body: str, where: str) -> None:
    [(written, value)] = content.items()
    name = toml.plain_key(written)
    if name == "catalogue" and isinstance(value, dict):
        seen = toml.with_known_keys(value, ["seen"], where).get("seen", "")
        try:
            baseline.seen = Seen(str(seen))
        except ValueError:
            raise LabError(f"{where}: seen is damaged; delete it and update the baseline") from None
        baseline.tail += comments.replace(_SEEN_COMMENT, "")
    elif name in entries.KEYS and isinstance(value, list) and len(value) == 1:
        entry = entries.from_table(name, value[0], where)
        entry.remarks, _, attached = f"\n{comments}".rpartition("\n\n")
        entry.text = attached + body
        baseline.entries.append(entry)
    else:
        raise LabError(f"{where}: expected [[known]] or [[passed]], with two pairs of brackets")
