"""Edits the source of modules as they are imported, in each process that has this folder on its path.

ALTERED_TORCH is a JSON list of ``[module, old, new]``. An empty ``old`` appends ``new``.
"""

import json
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

EDITS = json.loads(os.environ["ALTERED_TORCH"])


class Altering(SourceFileLoader):
    def get_code(self, fullname):  # past the cache of bytecode, in both directions
        source = self.get_source(fullname)
        for module, old, new in EDITS:
            if module == fullname:
                source = source.replace(old, new) if old else f"{source}\n{new}"
        return self.source_to_code(source, self.path)

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if any(module == name for module, _, _ in EDITS):
            spec = PathFinder.find_spec(name, path)
            spec.loader = cls(name, spec.origin)
            return spec


sys.meta_path.insert(0, Altering)
