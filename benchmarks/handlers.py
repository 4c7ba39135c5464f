"""What driving a class's handlers costs, and what its configurations add to a full run.

python benchmarks/handlers.py [FILE.py:INFO]
"""

import statistics
import sys
import tempfile
from pathlib import Path

from runs import COMMAND, seconds
from timing import report

ROUNDS = 3
TABLED = f"{Path(__file__).parents[1] / 'tests' / 'tabled.py'}:INFO"
DEFAULT_ALONE = """\
import dataclasses, sys
sys.path.insert(0, {folder!r})
from {module} import {name} as info
ONE = dataclasses.replace(info, options={{key: every[:1] for key, every in info.options.items()}})
"""


def main(target: str = TABLED) -> None:
    file, _, name = target.rpartition(":")
    path = Path(file).resolve()
    with tempfile.TemporaryDirectory() as folder:
        one = Path(folder, "default_alone.py")
        one.write_text(DEFAULT_ALONE.format(folder=str(path.parent), module=path.stem, name=name))
        handlers, configurations = [], []
        for _ in range(ROUNDS):
            unit = statistics.median(seconds([sys.executable, "-c", "import torch"]) for _ in "123")
            handlers.append(seconds([COMMAND, "check", target, "--only", "handlers"]) / unit)
            every, default = (seconds([COMMAND, "check", it]) for it in (target, f"{one}:ONE"))
            configurations.append(every / default)
    print(f"{target}; medians of {ROUNDS} rounds")
    met = report("--only handlers / import torch", statistics.median(handlers), at_most=15)
    met &= report("every configuration / one", statistics.median(configurations), at_most=2)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
