"""MONAI's images."""

import torch
from monai.data import MetaTensor

from subclass_lab import SubclassInfo


def scan(dense):
    spacing = torch.tensor([0.5, 0.5, 2.0, 1.0])
    return MetaTensor(dense, affine=spacing.diag(), meta={"patient": "p1", "labels": ["liver"]})


META = SubclassInfo("MetaTensor", from_dense=scan, role="data")
