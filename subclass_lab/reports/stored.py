"""Reading a JSON report back. ``report.schema.json`` describes the format."""

import dataclasses
import json
from pathlib import Path
from typing import Any, get_args

from subclass_lab.results import SCHEMA, STATUSES, Kind, LabError, Report, Result, UntestedLine
from subclass_lab.user_files import access

MOST_MEGABYTES = 100
_FIELDS = [field.name for field in dataclasses.fields(Result)]
_TEXTS = ("refused", "also", "configurations")


def load(path: Path) -> Report:
    try:
        document = json.loads(access.read(path, "report", MOST_MEGABYTES))
    except json.JSONDecodeError as error:
        raise LabError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise LabError(f"{path} is not a report: it is nested too deeply") from None
    if not isinstance(document, dict) or type(document.get("schema")) is not int:
        raise LabError(f"{path} is not a report of subclass-lab; --json writes one")
    if document["schema"] > SCHEMA:
        raise access.too_new(path, "schema", document["schema"], SCHEMA)
    for key, kind in {"results": list, "environment": dict}.items():
        if not isinstance(document.get(key), kind):
            raise LabError(f"{path} is damaged: it has no {key}")
    results = [_result(r, f"{path}, result {n}") for n, r in enumerate(document["results"], 1)]
    optional = ["notes", "stale", "strict", "complete", "baseline", "searches", "readiness"]
    optional += ["code_coverage", "min_coverage", "configurations", "roles", "fail_on", "left_out"]
    rest = {key: document[key] for key in optional if key in document}
    return Report(document["environment"], tuple(results), **rest)


def _result(record: Any, where: str) -> Result:
    if not isinstance(record, dict):
        raise LabError(f"{where} is damaged: it is not an object")
    values = {name: record[name] for name in _FIELDS if record.get(name) is not None}
    choices = {"status": STATUSES, "kind": get_args(Kind)}
    for name in dict.fromkeys([*_FIELDS[:4], *values]):
        value = values.get(name)
        if not _has_its_type(name, value) or value not in choices.get(name, [value]):
            raise LabError(f"{where} is damaged: its {name} is {value!r:.60}")
    values |= {name: tuple(values.get(name, ())) for name in _TEXTS}
    values["untested"] = tuple(UntestedLine(**line) for line in values.get("untested", ()))
    return Result(**values)


def _has_its_type(name: str, value: Any) -> bool:
    if name in _TEXTS:
        return isinstance(value, list) and all(isinstance(text, str) for text in value)
    if name == "untested":
        return isinstance(value, list) and all(map(_is_a_line, value))
    return isinstance(value, {"avoidable": bool, "compared": int}.get(name, str))


def _is_a_line(value: Any) -> bool:
    has_its_keys = isinstance(value, dict) and value.keys() == set(UntestedLine._fields)
    return has_its_keys and all(isinstance(text, str) for text in value.values())
