"""Run the lab on the libraries here, and write the first two tables in docs/ecosystem.md.

`make ecosystem` installs them and runs this. Reports and scripts go to build/ecosystem/. A red cell
or a finding is published only if its script, which does not use the lab, fails too.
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
CLASSES = {
    "torchao": "of_torchao:INT8 of_torchao:FLOAT8 of_torchao:NF4 of_torchao:INT8_TRAINING "
    "of_torchao:FLOAT8_TRAINING",
    "bitsandbytes": "of_bitsandbytes:PARAMS_4BIT",
    "optimum-quanto": "of_quanto:WEIGHT",
    "monai": "of_monai:META",
    "torch_geometric": "of_geometric:EDGES",
}
FINDINGS = [
    (
        "of_monai:META",
        "copy.deepcopy-independent",
        "editing a deep copy's affine edits the original",
    ),
    ("of_geometric:EDGES", "cache.no-stale-results", "the old cache answers after a write"),
    ("of_torchao:NF4", "copy.clone-equal", "`clone()` quantizes again"),
    ("of_torchao:INT8", "module.converts-dtype", "`.to(dtype)` is ignored"),
    ("of_quanto:WEIGHT", "copy.deepcopy-equal", "`deepcopy` raises"),
    ("of_quanto:WEIGHT", "aliasing.in-place-lands", "in-place writes are lost"),
    ("of_torch:MASKED", "aliasing.view-writes-through", "a write through a view misses the base"),
    ("of_torch:JAGGED", "module.checkpoint-loads-from-a-file-too", "it cannot load its own file"),
    ("of_dtensor:PARTIAL", "parameter.constant-init", "`fill_(2)` gives 4 on two ranks"),
]
MARKS = {"wrong": "**wrong**", "untried": "?", "not-applicable": "-"}


def report_of(targets, only, name):
    report = OUTPUT / f"{name}.json"
    report.unlink(missing_ok=True)
    outputs = [
        "--json",
        report,
        "--html",
        report.with_suffix(".html"),
        "--repro-dir",
        OUTPUT / name,
    ]
    files = [str(HERE / target.replace(":", ".py:")) for target in targets]
    command = [sys.executable, "-m", "subclass_lab", "check", *files, "--only", only, *outputs]
    if subprocess.run(command, cwd=ROOT).returncode not in (0, 1):
        sys.exit(f"the run on {name} could not be done; {PAGE.name} is left as it was")
    return json.loads(report.read_text(encoding="utf-8"))


def fails_by_itself(script):
    if not script or "check_subclass" in Path(ROOT, script).read_text(encoding="utf-8"):
        return False
    done = subprocess.run([sys.executable, script], cwd=ROOT, capture_output=True, text=True)
    Path(ROOT, script).with_suffix(".log").write_text(done.stderr, encoding="utf-8")
    return done.returncode != 0


def mark(state):
    status = state["status"]
    if status in ("wrong", "blocked", "upstream") and not fails_by_itself(state.get("repro")):
        print(f"no script confirms this, so it is not published: {state}")
        status = "untried"
    return MARKS.get(status, status) + "\\*" * bool(state["caveats"])


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def readiness_table():
    libraries = {target: name for name, targets in CLASSES.items() for target in targets.split()}
    readiness = report_of(libraries, "readiness", "readiness")["readiness"]
    rows = [
        [f"{library} {version(library)}", f"`{subject}`", *map(mark, states.values())]
        for library, (subject, states) in zip(libraries.values(), readiness.items(), strict=True)
    ]
    return table(["library", "class", *next(iter(readiness.values()))], rows)


def findings_table():
    rows = []
    for number, (target, check, what) in enumerate(FINDINGS):
        results = report_of([target], check, f"finding-{number}")["results"]
        failure = next((result for result in results if result["status"] == "fail"), None)
        if failure and fails_by_itself(failure["repro"]):
            rows.append([f"`{failure['subject']}`", what, f"`{check}`"])
        else:
            print(f"no script confirms this, so it is not published: {target}, {what}")
    return table(["class", "what happens", "check"], rows)


def main():
    OUTPUT.mkdir(parents=True, exist_ok=True)
    tables = [readiness_table(), findings_table()]
    text = PAGE.read_text(encoding="utf-8")
    text = re.sub(r"(?m)(^\|.*\n)+", lambda _: tables.pop(0), text, count=len(tables))
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
