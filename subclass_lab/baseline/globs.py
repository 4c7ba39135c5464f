"""Id globs with ``{a,b}`` alternatives: matching them, and writing few for many cells."""

import base64
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence, Set

from subclass_lab.vocabulary.areas import AFTER_THE_FIRST_RELEASE, SWEEP, VARYING
from subclass_lab.vocabulary.cells import matches

_WIDTH = 92
_HASH_BYTES = 3
# Of one glob; then of a whole file. Together they bound the time that matching takes.
_MOST_ALTERNATIVES, _LONGEST_PATTERN = 10_000, 300
_MOST_PATTERNS, _MOST_WILD, _MOST_WIDE = 100_000, 5_000, 250


def _choices(glob: str) -> list[list[str]]:
    parts = re.split(r"\{([^{}]*)\}", "".join(glob.split()))
    return [part.split(",") if index % 2 else [part] for index, part in enumerate(parts)]


def count_alternatives(glob: str) -> int:
    """Without listing them. Raises ValueError if they are too many or too long."""
    count, length = 1, 0
    for choice in _choices(glob):
        count, length = count * len(choice), length + max(map(len, choice))
        if count > _MOST_ALTERNATIVES:
            raise ValueError(f"{glob[:60]!r} has more than {_MOST_ALTERNATIVES} alternatives")
        if length > _LONGEST_PATTERN:
            raise ValueError(f"{glob[:60]!r} is longer than {_LONGEST_PATTERN} characters")
    return count


def alternatives(glob: str) -> list[str]:
    """The globs without braces."""
    choices = [choice for choice in _choices(glob) if choice != [""]]
    return list(dict.fromkeys(map("".join, itertools.product(*choices))))


def require_few_patterns(globs: Iterable[str]) -> None:
    """Raises ValueError. A wildcard that is a whole value, as the lab writes them, costs little."""
    globs = list(globs)
    if sum(map(count_alternatives, globs)) > _MOST_PATTERNS:
        raise ValueError(f"its globs stand for more than {_MOST_PATTERNS} patterns")
    wild = {one for glob in globs for one in alternatives(glob) if _is_wild(one)}
    if len(wild) > _MOST_WILD:
        raise ValueError(f"its globs stand for more than {_MOST_WILD} patterns with a wildcard")
    if sum(_is_wild(re.sub(r"=\*(?=[],])", "=", one)) for one in wild) > _MOST_WIDE:
        raise ValueError(
            f"its globs stand for more than {_MOST_WIDE} patterns with a wildcard other than name=*"
        )


def _is_wild(glob: str) -> bool:
    return "*" in glob or "?" in glob


def _split(cell_id: str) -> tuple[str, list[str]]:
    check, _, labels = cell_id.partition("[")
    return check, labels.removesuffix("]").split(",") if labels else []


def varies(cell_id: str) -> bool:
    """Whether it is the cell of a handler or a method, which not every subject has."""
    return _split(cell_id)[0] in VARYING


class Catalogue:
    """Every cell that the lab has, whether or not it is in this run."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.ids = list(dict.fromkeys(ids))
        self.by_check: dict[str, list[str]] = {}
        for cell_id in self.ids:
            self.by_check.setdefault(_split(cell_id)[0], []).append(cell_id)
        self._matched = {cell_id: frozenset([cell_id]) for cell_id in self.ids}
        self._matched |= {check: frozenset(ids) for check, ids in self.by_check.items()}
        self._by_lower_case: dict[str, frozenset[str]] = {}
        for name, ids in self._matched.items():
            self._by_lower_case[name.lower()] = ids | self._by_lower_case.get(name.lower(), ids)

    def matching(self, glob: str) -> frozenset[str]:
        """Letter case counts only where it tells cells apart, as with ``op=T`` and ``op=t``."""
        if glob not in self._matched:
            self._matched[glob] = self._search(glob)
        return self._matched[glob]

    def _search(self, glob: str) -> frozenset[str]:
        lower, check = glob.lower(), _split(glob.lower())[0]
        if not _is_wild(glob):
            return self._by_lower_case.get(lower, frozenset())
        pool = self.ids if _is_wild(check) else self._by_lower_case.get(check, ())
        longest = max(re.split("[*?]", lower), key=len)
        found = [i for i in pool if longest in i.lower() and matches(lower, i.lower())]
        return frozenset([i for i in found if matches(glob, i)] or found)

    def cells(self, globs: Iterable[str]) -> set[str]:
        patterns = {one for glob in globs for one in alternatives(glob)}
        return set().union(*map(self.matching, patterns))

    def absent(self, globs: Iterable[str]) -> list[str]:
        """The globs for cells that another torch or another release of the lab may have."""
        return [one for glob in globs for one in alternatives(glob) if not self.matching(one)]

    def describe(self, wanted: Set[str]) -> list[str]:
        """Globs without braces that match these cells and no other."""
        by_check = {check: wanted & {*ids} for check, ids in self.by_check.items()}
        return [g for check, ids in by_check.items() for g in self._describe_check(check, {*ids})]

    def _describe_check(self, check: str, wanted: set[str]) -> Iterator[str]:
        if varies(check):
            yield from sorted(wanted)
            return
        if len(wanted) == len(self.by_check[check]):
            yield check
            return
        left = set(wanted)
        for cell_id in sorted(wanted):
            if cell_id in left:
                exact = [glob for glob in _widenings(cell_id) if self.matching(glob) <= wanted]
                best = max(exact, key=lambda glob: len(self.matching(glob) & left))
                left -= self.matching(best)
                yield best


def _widenings(cell_id: str) -> Iterator[str]:
    check, labels = _split(cell_id)
    for choice in itertools.product(*((label, f"{label.partition('=')[0]}=*") for label in labels)):
        yield f"{check}[{','.join(choice)}]"


def packed(globs: Iterable[str]) -> list[str]:
    """Sorted, with globs that differ in their last name joined in braces, a line at a time."""
    families: dict[tuple[str, str], list[str]] = {}
    for glob in sorted(set(globs)):
        found = re.fullmatch(r"(.*=)([^=,]*)(\])|(\w+\.)([\w-]+)()", glob)
        head, name, tail = (g for g in found.groups() if g is not None) if found else (glob, "", "")
        families.setdefault((head, tail), []).append(name)
    lines = []
    for (head, tail), names in families.items():
        rows: list[list[str]] = [[]]
        for name in names:
            if rows[-1] and len(head + ",".join([*rows[-1], name]) + tail) > _WIDTH - 2:
                rows.append([])
            rows[-1].append(name)
        lines += [head + (f"{{{','.join(row)}}}" if row[1:] else row[0]) + tail for row in rows]
    return sorted(lines)


class Seen:
    """Hashes of the checks and parameter values that existed when a baseline was written.

    A glob such as ``*`` also matches the operators of a later torch and the checks of a later
    release. Those never passed, so that one is skipped must not count as lost coverage.
    """

    def __init__(self, text: str = "") -> None:
        """Raises ValueError if the text is damaged."""
        data = base64.b64decode("".join(text.split()), validate=True)
        self._hashes = {data[i : i + _HASH_BYTES] for i in range(0, len(data), _HASH_BYTES)}

    def add(self, ids: Sequence[str]) -> None:
        self._hashes.update(*map(self._hashes_of, ids))

    def __contains__(self, cell_id: str) -> bool:
        if not self._hashes:
            return not any(matches(glob, cell_id) for glob in AFTER_THE_FIRST_RELEASE)
        return self._hashes_of(cell_id) <= self._hashes

    def is_newer(self, cell_id: str) -> bool:
        """Whether a later release of the lab added it. A new operator or handler does not count."""
        check = _split(cell_id)[0]
        return (check if check in (SWEEP, *VARYING) else cell_id) not in self

    def __str__(self) -> str:
        return base64.b64encode(b"".join(sorted(self._hashes))).decode()

    @staticmethod
    def _hashes_of(cell_id: str) -> set[bytes]:
        check, labels = _split(cell_id)
        labels = [] if varies(check) else labels
        return {hashlib.sha256(word.encode()).digest()[:_HASH_BYTES] for word in (check, *labels)}
