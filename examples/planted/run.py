"""Plant the faults of faults.toml in copies of two real classes, and see what `handlers` says.

    python examples/planted/run.py [f8|idx]        with torchao and torch_geometric installed

caught  its handler's cell fails and did not before, or shows another problem first
also    only the cell's other problems have changed
"""

import collections
import importlib
import inspect
import itertools
import json
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

FAULTS = tomllib.loads(Path(__file__).with_name("faults.toml").read_text())
MODULES = {
    "f8": "torchao.quantization.quantize_.workflows.float8.float8_tensor",
    "idx": "torch_geometric.index",
}
INFOS = {
    "f8": """
from torchao.quantization.granularity import PerBlock, PerTensor
from subclass_lab import SubclassInfo

def _choose_quant_func_and_quantize_tensor(x, given):  # torchao's would give its own class
    return Float8Tensor.from_hp(x, given.float8_dtype, given.granularity, given.mm_config)

def make(dense, granularity=PerRow(), act=False, kernel_preference=KernelPreference.AUTO):
    inputs = QuantizeTensorToFloat8Kwargs(granularity=granularity) if act else None
    config = Float8MMConfig(use_fast_accum=True)
    return Float8Tensor.from_hp(dense, granularity=granularity, mm_config=config,
                                kernel_preference=kernel_preference, act_quant_kwargs=inputs)

Float8Tensor.__module__ = __name__
INFO = SubclassInfo("f8", from_dense=make, shapes=[(32, 64), (4, 32, 64)],
    dtypes=[torch.float32, torch.bfloat16],
    options={"granularity": [PerRow(), PerTensor(), PerBlock([16, 16])], "act": [False, True],
             "kernel_preference": [KernelPreference.AUTO, KernelPreference.TORCH]})
""",
    "idx": """
from subclass_lab import SubclassInfo

def make(dense, is_sorted=False, sized=True):
    data = (dense.sort().values if is_sorted else dense).contiguous()
    size = int(data.max()) + 1 if sized and data.numel() else None
    return Index(data, dim_size=size, is_sorted=is_sorted)

INFO = SubclassInfo("idx", from_dense=make, shapes=[(8,)], dtypes=[torch.int64, torch.int32],
    options={"is_sorted": [False, True], "sized": [True, False]})
""",
}


def planted(source, fault):
    start = source.index(fault["old"], source.index(fault["after"]))
    return source[:start] + fault["new"] + source[start + len(fault["old"]) :]


def problems(subject, source):
    """By the id of each failing cell, its messages without their numbers."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "copied.py").write_text(source + INFOS[subject])
        options = ["--only", "handlers.agrees-with-plain", "--no-config", "--json", "report.json"]
        command = [sys.executable, "-m", "subclass_lab", "check", "copied.py:INFO", *options]
        subprocess.run(command, cwd=folder, capture_output=True)
        results = json.loads(Path(folder, "report.json").read_text())["results"]
    failing = (result for result in results if result["status"] == "fail")
    return {
        r["id"]: [re.sub(r"-?\d+\.\d+", "", m) for m in (r["message"], *r["also"])] for r in failing
    }


def verdict(fault, before, after):
    cells = [cell for cell in after if fault["handler"] in cell]
    for word, shown in (("caught", slice(1)), ("also", slice(None))):
        for cell in cells:
            if new := [one for one in after[cell][shown] if one not in before.get(cell, ())]:
                return word, new[0]
    return "missed", ""


def main(*subjects):
    for subject in subjects or MODULES:
        source = inspect.getsource(importlib.import_module(MODULES[subject]))
        before, counts = problems(subject, source), collections.Counter()
        its_own = sorted(
            (f["group"], name) for name, f in FAULTS.items() if f["subject"] == subject
        )
        for _, group in itertools.groupby(its_own, lambda pair: pair[0]):
            names, faulty = [name for _, name in group], source
            for name in names:
                faulty = planted(faulty, FAULTS[name])
            after = problems(subject, faulty)
            for name in names:
                word, text = verdict(FAULTS[name], before, after)
                counts[word] += 1
                print(f"{name:32} {word:7} {text[:200]}", flush=True)
        print(subject, dict(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
