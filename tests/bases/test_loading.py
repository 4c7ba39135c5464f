"""What a file holds is checked against the class that loads it."""

import pickle
from pathlib import Path

import pytest
import stored_classes
import torch

from subclass_lab import reducers
from subclass_lab.bases import AnnotatedTensor, EncodedTensor, ForwardingTensor

GOLDEN = Path(__file__).with_name("golden")
FILES = sorted(path.name for path in GOLDEN.iterdir())
on_each_file = pytest.mark.parametrize("file", FILES)


def load(file):
    path, classes = (
        GOLDEN / file,
        [getattr(stored_classes, n) for n in ("Weight", "Measured", "Audio")],
    )
    if path.suffix == ".safetensors":
        return reducers.load_safetensors(path, classes)
    with torch.serialization.safe_globals(classes):
        return torch.load(path) if path.suffix == ".pt" else pickle.loads(path.read_bytes())


@pytest.fixture
def change(monkeypatch):
    """Put a later version of a class in its place. Fields are given with their defaults."""
    allowed = torch.serialization.get_safe_globals()

    def to(name, base, fields, **members):
        body = {"__module__": "stored_classes", "__annotations__": dict.fromkeys(fields, object)}
        body |= {name: value for name, value in fields.items() if value is not ...}
        body |= {n: staticmethod(f) for n, f in members.items()}
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(
            [one for one in allowed if one is not getattr(stored_classes, name)]
        )
        monkeypatch.setattr(stored_classes, name, type(name, (base,), body))

    yield to
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(allowed)


@on_each_file
def test_stored_files_open_whole(file):
    loaded, made = load(file), stored_classes.instances()
    for name, x in made.items():
        assert (type(loaded[name]), loaded[name].unit) == (type(x), "km")
        assert loaded[name].tolist() == x.tolist()
        assert vars(loaded[name]).keys() == vars(x).keys()
    weight = loaded["weight"]
    assert weight.residue.tolist() == [[0.25] * 2] * 4 and loaded["audio"].requires_grad
    loaded["rows"].add_(0.375)
    assert weight.to_dense()[:, 0].tolist() == [0, 3, 5, 6]
    assert weight.residue[1, 0] == -0.375


@on_each_file
@pytest.mark.parametrize(
    ("decode", "problem"),
    [
        (lambda values: values, "has 'low', which the class does not know"),
        (lambda values, zero: values, "lacks 'zero' and has 'low'"),
        (lambda values, low, gain: values, "lacks 'gain'"),
    ],
)
def test_a_part_that_is_missing_or_unknown_is_named(file, decode, problem, change):
    change("Weight", EncodedTensor, {"unit": "m"}, encode=lambda x: {}, decode=decode)
    with pytest.raises(ValueError, match=f"a stored Weight {problem}"):
        load(file)


@on_each_file
@pytest.mark.parametrize(
    ("name", "base"), [("Measured", ForwardingTensor), ("Audio", AnnotatedTensor)]
)
@pytest.mark.parametrize(
    ("fields", "problem"),
    [({"units": "m"}, "has 'unit'"), ({"unit": "m", "rate": ...}, "lacks 'rate'")],
)
def test_a_field_that_is_missing_or_renamed_is_named(file, name, base, fields, problem, change):
    change(name, base, fields)
    with pytest.raises(ValueError, match=f"a stored {name} {problem}"):
        load(file)


def test_a_field_that_the_class_has_dropped_is_named(change):
    change("Measured", ForwardingTensor, {})
    with pytest.raises(ValueError, match="has 'unit'"):
        load("v2.pt")


@on_each_file
def test_an_added_field_gets_its_own_copy_of_the_default(file, change):
    change("Measured", ForwardingTensor, {"unit": "m", "tags": []})
    load(file)["measured"].tags.append(1)
    assert load(file)["measured"].tags == stored_classes.Measured(torch.ones(1)).tags == []


@on_each_file
def test_the_class_can_upgrade_its_old_state(file, change):
    def upgrade(state):
        if "low" in state:
            state["values_part"] = state["values_part"] + state.pop("low")
            state["units"] = state.pop("unit")
        return state

    functions = {"encode": lambda x: {"values": x}, "decode": lambda values: values}
    change("Weight", EncodedTensor, {"units": "m"}, upgrade_state=upgrade, **functions)
    weight = load(file)["weight"]
    assert (weight.to_dense()[1].tolist(), weight.units, weight.note) == ([2, 3], "km", "mine")


def test_a_newer_record_is_refused():
    x = stored_classes.Audio(torch.ones(1))
    with pytest.raises(ValueError, match="upgrade subclass-lab"):
        x.__setstate__({"unit": "m", "_stored_as": (3,)})
