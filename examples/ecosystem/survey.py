"""Run the lab on every library here, and write the tables in docs/ecosystem.md.

`make ecosystem` installs them and runs this. Full reports and scripts go to build/ecosystem/.
"""

import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
OUTPUT = ROOT / "build" / "ecosystem"
PAGE = ROOT / "docs" / "ecosystem.md"
LIBRARIES = {
    "of_torch": "torch",
    "of_dtensor": "torch",
    "of_torchao": "torchao",
    "of_quanto": "optimum-quanto",
    "of_monai": "monai",
    "of_geometric": "torch_geometric",
    "of_torchvision": "torchvision",
}
STATUSES = ("pass", "fail", "upstream", "unsupported", "skip")
MARKS = {
    "works": "works",
    "wrong": "**wrong**",
    "blocked": "blocked",
    "upstream": "torch",
    "untried": "-",
}


def report_of(module):
    report, page = OUTPUT / f"{module}.json", OUTPUT / f"{module}.html"
    report.unlink(missing_ok=True)
    outputs = ["--json", report, "--html", page, "--repro-dir", OUTPUT / module]
    target = (HERE / f"{module}.py").relative_to(ROOT)
    command = [sys.executable, "-m", "subclass_lab", "check", target, "--timeout", "20", *outputs]
    if subprocess.run(command, cwd=ROOT).returncode not in (0, 1):
        sys.exit(f"the run on {module} could not be done; {PAGE.name} is left as it was")
    return json.loads(report.read_text(encoding="utf-8"))


def row(library, subject, results):
    failures = [result for result in results if result["status"] == "fail"]
    counts = [sum(result["status"] == status for result in results) for status in STATUSES]
    causes = len({result["cause"] for result in failures})
    areas = ", ".join(dict.fromkeys(result["area"] for result in failures))
    return [f"{library} {version(library)}", f"`{subject}`", *counts, causes, areas]


def readiness_row(subject, readiness):
    return [f"`{subject}`", *(MARKS[entry["status"]] for entry in readiness.values())]


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def main():
    OUTPUT.mkdir(parents=True, exist_ok=True)
    counts, readiness = [], {}
    for module, library in LIBRARIES.items():
        report = report_of(module)
        readiness |= report["readiness"]
        for subject in report["readiness"]:
            results = [result for result in report["results"] if result["subject"] == subject]
            counts.append(row(library, subject, results))
    workflows = next(iter(readiness.values()))
    tables = [
        table(["class", *workflows], [readiness_row(*item) for item in readiness.items()]),
        table(["library", "class", *STATUSES, "findings", "areas that fail"], counts),
    ]
    text = PAGE.read_text(encoding="utf-8")
    text = re.sub(r"(?m)(^\|.*\n)+", lambda _: tables.pop(0), text, count=len(tables))
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
