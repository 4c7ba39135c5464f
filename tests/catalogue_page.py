"""Writes docs/checks.md."""

import itertools


def as_markdown(checks):
    lines = [
        "# Checks",
        "",
        "Generated from the checks' docstrings; refresh it with",
        "`EXPECTTEST_ACCEPT=1 .venv/bin/pytest tests/test_docs.py`.",
        "`subclass-lab explain CHECK` adds the reason and the fix.",
        "[Results](results.md#refusals-and-accidents) says what each level means.",
    ]
    for area, members in itertools.groupby(checks, lambda check: check.area):
        lines += ["", f"## {area}", "", "| check | what must hold | level | parameters |"]
        lines.append("| --- | --- | --- | --- |")
        for check in members:
            level = "of torch itself" if check.of_torch else check.level
            params = ", ".join(f"`{param.name}`" for param in check.params)
            lines.append(f"| `{check.id}` | {check.rule} | {level} | {params} |")
    return "\n".join(lines) + "\n"
