"""What one entry of a baseline says."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from subclass_lab.baseline.globs import count_alternatives
from subclass_lab.results import Kind, LabError
from subclass_lab.user_files import toml

KEYS = {
    "known": ("subject", "status", "kind", "reason", "torch", "device", "owner", "ids"),
    "passed": ("subject", "torch", "device", "ids", "except"),
}
_CHOICES: dict[str, Sequence[str]] = {
    "status": ("fail", "upstream", "warn"),
    "kind": get_args(Kind),
}


@dataclass
class Entry:
    """A ``[[known]]`` or ``[[passed]]`` table. With no status or kind, it accepts any."""

    table: str
    subject: str
    ids: list[str]
    excepted: list[str] = field(default_factory=list)
    status: str | None = None
    kind: str | None = None
    reason: str = ""
    torch: str | None = None
    device: str | None = None
    owner: str | None = None  # it then accepts only that package's findings, and is never edited
    text: str = ""  # as the file has it, with its comments
    remarks: str = ""  # comments above it that stand apart, and so outlive it

    def applies(self, environment: Mapping[str, str]) -> bool:
        device = environment["device"]
        if self.device not in (None, device, device.partition(":")[0]):
            return False
        # A nightly of 2.17 counts as 2.17.
        release = Version(environment["torch"]).base_version
        return self.torch is None or release in _specifiers(self.torch)


def _specifiers(scope: str) -> SpecifierSet:
    scope = "".join(scope.split())
    return SpecifierSet(re.sub(r"^(?:==)?(\d+(?:\.\d+)*)(?:\.\*)?$", r"==\1.*", scope))


def from_table(table: str, written: Mapping[str, Any], where: str) -> Entry:
    values = toml.with_known_keys(written, KEYS[table], where)
    for key in ("subject", "ids"):
        if key not in values:
            raise LabError(f"{where}: this entry has no {key}")
    ids, excepted = (_globs(values.pop(key, []), key, where) for key in ("ids", "except"))
    for key, value in values.items():
        if not isinstance(value, str):
            raise LabError(f"{where}: {key} must be a string in quotes, got {value!r}")
        value = values[key] = value if key in ("subject", "reason", "owner") else value.lower()
        if key in _CHOICES and value not in _CHOICES[key]:
            hint = toml.suggestion(value, _CHOICES[key])
            raise LabError(f"{where}: {value!r} is not a {key}; {hint}")
    try:
        _specifiers(values.get("torch", ""))
    except ValueError:
        example = 'such as "2.6" or ">=2.6,<2.14"'
        raise LabError(f"{where}: {values['torch']!r} is not a version range {example}") from None
    return Entry(table, ids=ids, excepted=excepted, **values)


def _globs(value: Any, key: str, where: str) -> list[str]:
    globs = toml.strings(value, key, where)
    try:
        for glob in globs:
            count_alternatives(glob)
    except ValueError as error:
        raise LabError(f"{where}: {error}") from None
    return globs
