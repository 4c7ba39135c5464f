"""Specimen subclasses, written to be copied, and the database of subjects."""

from subclass_lab.bases import WrapperTensor
from subclass_lab.zoo.custom_geometry import (
    WrapperTensorWithCustomSizes,
    WrapperTensorWithCustomStrides,
)
from subclass_lab.zoo.database import register, subclass_db
from subclass_lab.zoo.diagonal import DiagTensorBelow
from subclass_lab.zoo.factory import SubclassWithTensorFactory
from subclass_lab.zoo.logging_tensor import LoggingTensor
from subclass_lab.zoo.non_wrapper import NonWrapperTensor
from subclass_lab.zoo.quantized import QuantizedTensor
from subclass_lab.zoo.sparse import SparseTensor
from subclass_lab.zoo.stock_parameter import StockParameter
from subclass_lab.zoo.stock_storage import StockStorageTensor
from subclass_lab.zoo.stock_wrapper import StockWrapper

__all__ = [
    "DiagTensorBelow",
    "LoggingTensor",
    "NonWrapperTensor",
    "QuantizedTensor",
    "SparseTensor",
    "StockParameter",
    "StockStorageTensor",
    "StockWrapper",
    "SubclassWithTensorFactory",
    "WrapperTensor",
    "WrapperTensorWithCustomSizes",
    "WrapperTensorWithCustomStrides",
    "register",
    "subclass_db",
]
