"""The code in the docs runs, and prints what they say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from subclass_lab import bases

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (DOCS / page).read_text())


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    outputs = []
    for language, text in blocks("tutorial.md"):
        first, _, shown = text.partition("\n")
        if language == "python":
            (tmp_path / first.removeprefix("# ")).write_text(text)
            continue
        command = first.removeprefix("$ ").split()
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert language == "sh" or done.stdout == shown
        outputs.append(done.stdout)
    assert len(outputs) == 3
    assert outputs[0].endswith("Nothing failed.\n")


def test_the_examples_of_the_reference():
    variables = {"__name__": __name__}
    for _, text in blocks("bases.md"):
        exec(text, variables)
    weight, x = variables["weight"].detach(), torch.randn(2, 32)
    expected = x @ weight.to_dense().T
    variables["Int8"].decode = None
    torch.testing.assert_close(torch.nn.functional.linear(x, weight), expected)


def test_the_reference_names_what_is_public():
    text = (DOCS / "bases.md").read_text()
    classes = bases.EncodedTensor, bases.ForwardingTensor
    names = [*bases.__all__, *(name for cls in classes for name in vars(cls) if name[0] != "_")]
    assert [name for name in names if f"`{name}" not in text] == ["handled_ops"]
