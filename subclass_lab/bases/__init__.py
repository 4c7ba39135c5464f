"""Base classes for tensor subclasses. You write what is particular to yours; see docs/bases.md."""

from subclass_lab.bases._annotated import AnnotatedTensor
from subclass_lab.bases._encoded import EncodedTensor
from subclass_lab.bases._fields import field
from subclass_lab.bases._forwarding import ForwardingTensor
from subclass_lab.bases._wrapper import WrapperTensor

__all__ = ["AnnotatedTensor", "EncodedTensor", "ForwardingTensor", "WrapperTensor", "field"]
