"""torchvision's tv_tensors, whose operations return plain tensors by design."""

from torchvision import tv_tensors

from subclass_lab import SubclassInfo

IMAGE = SubclassInfo("Image", closed_under_ops=False, from_dense=tv_tensors.Image, role="data")
BOXES = SubclassInfo(
    "BoundingBoxes",
    closed_under_ops=False,
    from_dense=lambda dense: tv_tensors.BoundingBoxes(dense, format="CXCYWH", canvas_size=(20, 30)),
    role="data",
)
