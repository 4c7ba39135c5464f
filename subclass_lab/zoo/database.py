"""``subclass_db``: every registered class, with its info."""

import functools

import torch

from subclass_lab.info import SubclassInfo
from subclass_lab.zoo import custom_geometry
from subclass_lab.zoo.diagonal import DiagTensorBelow
from subclass_lab.zoo.factory import SubclassWithTensorFactory
from subclass_lab.zoo.logging_tensor import LoggingTensor
from subclass_lab.zoo.non_wrapper import NonWrapperTensor
from subclass_lab.zoo.quantized import QuantizedTensor
from subclass_lab.zoo.sparse import SparseTensor
from subclass_lab.zoo.stock_parameter import StockParameter
from subclass_lab.zoo.stock_storage import StockStorageTensor
from subclass_lab.zoo.stock_wrapper import StockWrapper

subclass_db: dict[type[torch.Tensor], SubclassInfo] = {}


def register(cls: type[torch.Tensor], info: SubclassInfo) -> None:
    """Add ``cls`` to ``subclass_db``, so that naming the class is enough to check it."""
    if not (isinstance(cls, type) and issubclass(cls, torch.Tensor)):
        raise TypeError(f"register() needs a torch.Tensor subclass, got {cls!r}")
    if not isinstance(info, SubclassInfo):
        raise TypeError(f"register() needs a SubclassInfo, got {info!r}")
    for other, known in subclass_db.items():
        if known.name == info.name and _home(other) != _home(cls):
            raise ValueError(f"the name {info.name!r} is already registered, for {_home(other)}")
    subclass_db[cls] = info


def _home(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"  # the same after a notebook cell is run again


def _with_capsules(cls: type[torch.Tensor], dense: torch.Tensor) -> torch.Tensor:
    tensor = cls(dense)
    tensor.size()
    tensor.stride()
    return tensor


register(torch.Tensor, SubclassInfo("base_tensor", from_dense=lambda dense: dense))
for _cls, _name in (
    (custom_geometry.WrapperTensorWithCustomSizes, "wrapper_with_custom_sizes"),
    (custom_geometry.WrapperTensorWithCustomStrides, "wrapper_with_custom_strides"),
):
    register(_cls, SubclassInfo(_name, from_dense=functools.partial(_with_capsules, _cls)))
register(SparseTensor, SubclassInfo("sparse_tensor", from_dense=SparseTensor.from_dense))
register(
    DiagTensorBelow,
    SubclassInfo("diag_tensor_below", closed_under_ops=False, from_dense=DiagTensorBelow),
)
register(NonWrapperTensor, SubclassInfo("non_wrapper_tensor", from_dense=NonWrapperTensor))
register(LoggingTensor, SubclassInfo("logging_tensor", from_dense=LoggingTensor))
register(
    SubclassWithTensorFactory, SubclassInfo("tensor_factory", from_dense=SubclassWithTensorFactory)
)
register(
    QuantizedTensor,
    SubclassInfo(
        "quantized_tensor",
        closed_under_ops=False,
        from_dense=QuantizedTensor.from_dense,
        use=lambda w: torch.nn.functional.linear(w.new_ones(2, w.shape[-1]), w),
        autograd="frozen",
    ),
)
register(StockWrapper, SubclassInfo("stock_wrapper", from_dense=StockWrapper))
register(StockStorageTensor, SubclassInfo("stock_storage", from_dense=StockStorageTensor))
register(
    StockParameter,
    SubclassInfo("stock_parameter", closed_under_ops=False, from_dense=StockParameter),
)
