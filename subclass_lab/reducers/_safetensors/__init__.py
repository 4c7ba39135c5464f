"""Subclasses in an ordinary safetensors file. docs/safetensors.md describes the format.

``nodes``    what both directions know of the format
``writing``  from objects to nodes
``entries``  from the memory of tensors to the entries of the file
``reading``  from nodes to objects
"""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from subclass_lab.reducers._safetensors import nodes
from subclass_lab.reducers._safetensors.nodes import BadFile
from subclass_lab.reducers._safetensors.reading import NodeReader
from subclass_lab.reducers._safetensors.writing import NodeWriter
from subclass_lab.user_files.atomic import replacing

_LENGTH_BYTES = 8  # the file starts with the length of its header


def save_safetensors(
    state_dict: Mapping[Any, Any],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write tensors of any subclass, with no pickle. A file is replaced as ``save`` does it.

    Raises TypeError, with its path, for a part that the format cannot hold.
    """
    import safetensors

    if not isinstance(state_dict, Mapping):
        raise TypeError(f"expected a state dict, got a {type(state_dict).__name__}")
    metadata = dict(metadata or {})
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise TypeError("metadata must map strings to strings")
    if sys.byteorder != "little":
        raise NotImplementedError("save_safetensors needs a little-endian machine")
    written, entries = NodeWriter().write(state_dict)
    structure = json.dumps({"version": nodes.VERSION, "nodes": written}, separators=(",", ":"))
    metadata = {"format": "pt", **metadata, nodes.KEY: structure}
    specs = {
        name: safetensors.TensorSpec(dtype=dtype, shape=shape, data_ptr=address, data_len=length)
        for name, (dtype, shape, address, length, _) in entries.items()
    }
    with replacing(Path(path)) as draft:
        if draft.exists():  # a device or a pipe, which the library would rename its file over
            draft.write_bytes(safetensors.serialize(specs, metadata))
            return
        draft.touch()
        usual_mode = draft.stat().st_mode  # the library's own file is private
        try:
            safetensors.serialize_file(specs, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {os.fspath(path)}: {error}") from error
        draft.chmod(usual_mode)


def load_safetensors(
    path: str | os.PathLike[str], allow: Iterable[type] = (), device: Any = "cpu"
) -> dict[Any, Any]:
    """Read any safetensors file, building no class but those in ``allow`` and importing none.

    Raises ValueError for a file that is damaged, too new, or names another class.
    """
    import safetensors

    classes = [allow] if isinstance(allow, type) else list(allow)
    if strangers := [cls for cls in classes if not isinstance(cls, type)]:
        raise TypeError(f"allow takes classes, got {strangers[0]!r}")
    with open(path, "rb") as stream:  # for the usual errors of a missing file
        head = stream.read(_LENGTH_BYTES + 1)
    try:
        with safetensors.safe_open(path, "pt") as file:
            reader = NodeReader(file, classes, torch.device(device))
            structure = (file.metadata() or {}).get(nodes.KEY)
            return reader.entries() if structure is None else reader.read(_nodes_in(structure))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{os.fspath(path)} {_what_is_wrong(head, error)}") from error
    except BadFile as error:
        raise ValueError(f"{os.fspath(path)} {error}") from error.__cause__


def _what_is_wrong(head: bytes, error: Exception) -> str:
    if head[_LENGTH_BYTES:] not in (b"", b"{"):
        return "is not a safetensors file"
    if any(words in str(error) for words in ("too small", "header length", "not fully covered")):
        return "is truncated, or has another length than its header says"
    return f"has a damaged header: {error}"


def _nodes_in(structure: str) -> list[Any]:
    try:
        document = json.loads(structure)
    except RecursionError:
        raise BadFile(nodes.TOO_DEEP) from None
    except ValueError as error:
        raise nodes.inconsistent(f"its structure is not JSON ({error})") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise nodes.inconsistent("its structure has no version")
    if version > nodes.VERSION:
        said = f"has format version {version}, and this release reads up to {nodes.VERSION}"
        raise BadFile(f"{said}; upgrade subclass-lab")
    found = document.get("nodes")
    if not (found and isinstance(found, list) and all(isinstance(n, dict) for n in found)):
        raise nodes.inconsistent("its structure has no list of nodes")
    return found
