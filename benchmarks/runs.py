"""Wall time of the command, over that of `python -c "import torch"` in the same run.

python benchmarks/runs.py [MODULE:CLASS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

COMMAND = str(Path(sys.executable).with_name("subclass-lab"))
ROUNDS = 5
LATER_AREAS = "devices,distributed,training,libraries"
QUICK = ["--skip", f"ops,compile,{LATER_AREAS}"]


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    status = subprocess.run(command, stdout=subprocess.DEVNULL).returncode
    if status > 1:
        sys.exit(f"{' '.join(command)} could not be done")
    return time.perf_counter() - start


def peak_megabytes(command: list[str]) -> float:
    """Of the whole process tree, with each shared page counted once."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        try:
            tree = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in tree))
        except psutil.Error:
            continue  # a worker ended meanwhile
        time.sleep(0.2)
    return peak / 2**20


def main(target: str = "subclass_lab.zoo:LoggingTensor") -> None:
    commands = {
        "--help": [COMMAND, "--help"],
        "check, the first ten areas": [COMMAND, "check", target, *QUICK],
        "check --only devices": [COMMAND, "check", target, "--only", "devices"],
        "check --only distributed": [COMMAND, "check", target, "--only", "distributed"],
        "check, the first twelve areas": [COMMAND, "check", target, "--skip", LATER_AREAS],
        "check --skip libraries": [COMMAND, "check", target, "--skip", "libraries"],
        "check": [COMMAND, "check", target],
    }
    ratios: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(ROUNDS):
        unit = seconds([sys.executable, "-c", "import torch"])
        for name, command in commands.items():
            ratios[name].append(seconds(command) / unit)
    print(f"{target} on {os.cpu_count()} cores; median and range of {ROUNDS} rounds")
    for name, found in ratios.items():
        print(f"{name:38} {statistics.median(found):5.2f}x  ({min(found):.2f} to {max(found):.2f})")

    module, name = target.split(":")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "several.py")
        file.write_text(f"from {module} import {name}\nTEN = [{name}] * 10\n")
        one, ten = ([COMMAND, "check", subjects, *QUICK] for subjects in (target, f"{file}:TEN"))
        print(f"{'ten subjects over one':38} {seconds(ten) / seconds(one):5.2f}x the time")
        print(f"{'':38} {peak_megabytes(ten) / peak_megabytes(one):5.2f}x the peak memory")


if __name__ == "__main__":
    main(*sys.argv[1:])
