"""From what the user names to import addresses, and from addresses back to objects."""

import contextlib
import difflib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from subclass_lab.cell.thrown import described
from subclass_lab.info import SubclassInfo
from subclass_lab.processes.child import is_ctrl_c
from subclass_lab.results import LabError
from subclass_lab.subject import live, saved_specimens
from subclass_lab.subject.building import Given
from subclass_lab.subject.specimen import Specimen
from subclass_lab.vocabulary.address import Address, ImportCode, import_statement, root_of
from subclass_lab.zoo import subclass_db

ZOO = "subclass_lab.zoo:subclass_db"
_NAME_IT = "an instance or a model must be named, as in file.py:model"


def parse(target: str) -> Address:
    """``module``, ``module:name``, ``file.py`` or ``file.py:name``."""
    drive, rest = os.path.splitdrive(target.strip())
    place, colon, attribute = rest.rpartition(":") if ":" in rest else (rest, "", "")
    place = drive + place
    if not place or (colon and not attribute):
        raise LabError(f"{target!r} is not a target; write module:name or file.py:name")
    if not (place.endswith(".py") or "/" in place or os.sep in place):
        address = Address(place, None, attribute)
    elif Path(place).is_file():
        file = Path(place).resolve()
        address = Address(_module_name(file), str(file), attribute)
    else:
        raise LabError(f"there is no file {place}")
    return address._replace(root=root_of(import_home(address).__name__))


def resolve(target: str, folder: str | None = None) -> list[Address]:
    """The subjects that a target stands for. Copies of live objects go into ``folder``."""
    base = parse(target)
    attribute = base.attribute
    if not attribute:
        return _defined_in(import_home(base), base, target)
    name, *positions = attribute.replace("]", "").split("[")
    if not all(map(str.isdecimal, positions)):
        raise LabError(f"in {target}, only a position such as [0] may follow the name")
    base = base._replace(attribute=name, indexes=tuple(map(int, positions)))
    found = [
        base._replace(indexes=base.indexes + indexes, saved=saved_specimens.save(member, folder))
        for indexes, member in flatten(_member_at(base), target)
    ]
    if not found:
        raise LabError(f"{target} is empty")
    return found


def flatten(obj: Any, label: str) -> Iterator[tuple[tuple[int, ...], Any]]:
    """The subjects in a subject, list or dict, with the indexes that lead to each."""
    if (members := _members(obj, label)) is None:
        as_given(obj, label)
        yield (), obj
        return
    for index, member in enumerate(members):
        for indexes, subject in flatten(member, f"{label}[{index}]"):
            yield (index, *indexes), subject


def _members(obj: Any, label: str = "the subject") -> list[Any] | None:
    return live.specimens_in(obj, label) if live.is_live(obj) else _items(obj)


def _items(obj: Any) -> list[Any] | None:
    if isinstance(obj, Mapping):
        return list(obj.values())
    return list(obj) if isinstance(obj, list | tuple) and not _is_info(obj) else None


def _is_info(obj: Any) -> bool:
    """Ours, or one with the same first three fields, such as PyTorch's."""
    fields = ("name", "create_fn", "closed_under_ops")
    return not isinstance(obj, type | ModuleType) and all(
        inspect.getattr_static(obj, name, fields) is not fields for name in fields
    )


def as_given(obj: Any, label: str) -> Given:
    if isinstance(obj, SubclassInfo | Specimen):
        return obj
    if _is_info(obj):
        return SubclassInfo(obj.name, obj.create_fn, obj.closed_under_ops)
    if isinstance(obj, type):
        if not issubclass(obj, Tensor):
            raise LabError(f"{label} is the class {obj.__name__}, not a torch.Tensor subclass")
        return subclass_db.get(obj, obj)
    if callable(obj):
        return obj
    raise LabError(
        f"{label} is of type {type(obj).__name__}; expected a torch.Tensor subclass, an instance, "
        "a model, a state dict, a from_dense function, a SubclassInfo, or a list or dict of them"
    )


def _member_at(address: Address) -> Any:
    obj = fetch(address)
    for index in address.indexes:
        members = _members(obj) or []
        if index >= len(members):
            raise LabError(f"{address.module}:{address.attribute} has no member {index}")
        obj = members[index]
    return obj


def load(address: Address) -> Given:
    if address.saved:
        with contextlib.suppress(*[LabError] * bool(address.module)):  # it can still be imported
            return saved_specimens.load(address.saved)
    return as_given(_member_at(address), f"{address.module}:{address.attribute}")


def import_code(address: Address, picks_the_specimen: bool = True) -> ImportCode:
    if address.saved and not address.module:
        return saved_specimens.import_code(address.saved)
    name = address.attribute.partition(".")[0]
    statement = import_statement(address.module, name)
    obj, expression = fetch(address), address.attribute
    for index in address.indexes:
        if live.is_live(obj):
            if picks_the_specimen:
                statement += f"\nfrom {live.__name__} import specimens_in"
                expression = f"specimens_in({expression})[{index}]"
            break
        expression = f"list({expression}.values())" if isinstance(obj, Mapping) else expression
        obj, expression = (_items(obj) or [])[index], f"{expression}[{index}]"
    if isinstance(obj, type) and obj in subclass_db:
        statement += "\nfrom subclass_lab.zoo import subclass_db"
        expression = f"subclass_db[{expression}]"
    return ImportCode(name, statement, expression)


def fetch(address: Address) -> Any:
    obj: Any = import_home(address)
    for name in address.attribute.split("."):
        if not hasattr(obj, name):
            nearest = difflib.get_close_matches(name, dir(obj), n=1)
            hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise LabError(f"{address.module} has no name {address.attribute!r}{hint}")
        obj = getattr(obj, name)
    return obj


def _package_root(file: Path) -> Path:
    return next(folder for folder in file.parents if not (folder / "__init__.py").exists())


def _module_name(file: Path) -> str:
    parts = file.with_suffix("").relative_to(_package_root(file)).parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


def import_home(address: Address) -> ModuleType:
    folders = [Path.cwd()]
    if address.file:
        folders += [Path(address.file).parent, _package_root(Path(address.file))]
    for folder in map(str, folders):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    try:
        return _import_file(address) if address.file else importlib.import_module(address.module)
    except LabError:
        raise
    except BaseException as error:
        if is_ctrl_c(error):
            raise
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{address.module}.".startswith(f"{missing}."):
            raise LabError(f"there is no module named {missing!r}") from None
        raise LabError(f"importing {address.module} raised {described(error)}") from None


def _import_file(address: Address) -> ModuleType:
    name, file = address.module, Path(address.file or "")
    # A file may be named like a module that is loaded already, such as copy.py.
    while name in sys.modules and not _is_from(sys.modules[name], file):
        name += "_"
    if name in sys.modules:
        return sys.modules[name]
    if (file.parent / "__init__.py").exists() and name == _module_name(file):
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _is_from(module: ModuleType, file: Path) -> bool:
    return Path(getattr(module, "__file__", None) or "").resolve() == file.resolve()


def _defined_in(module: ModuleType, base: Address, target: str) -> list[Address]:
    names = {id(obj): name for name, obj in reversed(vars(module).items())}
    members = {name: obj for name, obj in vars(module).items() if names[id(obj)] == name}
    infos = {name: obj for name, obj in members.items() if _is_info(obj)}
    classes = {
        name: obj
        for name, obj in members.items()
        if isinstance(obj, type)
        and issubclass(obj, Tensor)
        and f"{obj.__module__}.".startswith(f"{module.__name__}.")
    }
    found = [base._replace(attribute=name) for name in infos]
    for name, cls in classes.items():
        if not any(_is_built_by(info, cls) for info in infos.values()):
            is_base = any(cls in other.__mro__[1:] for other in classes.values())
            found.append(base._replace(attribute=name, optional=is_base or bool(infos)))
    if not found:
        raise LabError(f"{target} defines no torch.Tensor subclass and no SubclassInfo; {_NAME_IT}")
    return found


def _is_built_by(info: Any, cls: type) -> bool:
    factory = getattr(info, "from_dense", None) or info.create_fn
    code = getattr(factory, "__code__", None)
    owner = getattr(factory, "__self__", factory)
    is_named = cls.__name__ in getattr(code, "co_names", ())
    return owner is cls or subclass_db.get(cls) is info or is_named


def locate(obj: Any) -> Address | None:
    """The address of an object that the caller passed, if importing a module can find it again."""
    registered = next((cls for cls, info in subclass_db.items() if info is obj), None)
    return _search(obj) or (_search(registered) if registered else None)


def _search(obj: Any) -> Address | None:
    factory = getattr(obj, "from_dense", None) or getattr(obj, "create_fn", None) or obj
    home = getattr(obj if isinstance(obj, type) else factory, "__module__", None) or ""
    for name in (home, *reversed(list(sys.modules))):
        module = sys.modules.get(name)
        if name in ("__main__", "__mp_main__") or not isinstance(module, ModuleType):
            continue
        file = vars(module).get("__file__")
        if file and (
            found := _find_in(module, obj, deep=name == home or "site-packages" not in file)
        ):
            return address_of(name)._replace(attribute=found[0], indexes=found[1])
    return None


def address_of(module: str) -> Address:
    """Of a module that has been imported from a file."""
    file, root = vars(sys.modules[module])["__file__"], root_of(module)
    seen_in = file if root and _module_name(Path(file).resolve()) == module else None
    return Address(module, None if _is_importable(module) else file, "", seen_in=seen_in, root=root)


def _find_in(module: ModuleType, obj: Any, deep: bool) -> tuple[str, tuple[int, ...]] | None:
    qualified = getattr(obj, "__qualname__", "<locals>")
    if "<" not in qualified and getattr(obj, "__module__", None) == module.__name__:
        found: Any = module
        for name in qualified.split("."):
            found = getattr(found, name, None)
        if found == obj:
            return qualified, ()
    for name, value in list(vars(module).items()):
        if value is obj:
            return name, ()
        # Positions in subclass_db depend on what else the process has imported.
        if deep and type(value) in (list, tuple, dict) and value is not subclass_db:
            for index, member in enumerate(_items(value) or ()):
                if member is obj:
                    return name, (index,)
    return None


def _is_importable(name: str) -> bool:
    """False for a module that was loaded from a file outside ``sys.path``, as pytest may do."""
    return importlib.machinery.PathFinder.find_spec(name.partition(".")[0]) is not None
