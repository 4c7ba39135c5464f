"""DTensor on two ranks, in each placement."""

import functools

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from subclass_lab import SubclassInfo


@functools.cache
def mesh_of(device_type):
    return init_device_mesh("cpu" if device_type == "meta" else device_type, (2,))


def placed(placement, dense):
    mesh = mesh_of(dense.device.type)
    if not placement.is_partial():
        return distribute_tensor(dense, mesh, [placement], src_data_rank=None)
    is_inexact = dense.is_floating_point() or dense.is_complex()
    term = dense / 2 if is_inexact else dense * (mesh.get_rank() == 0)
    return DTensor.from_local(term, mesh, [placement])


def info_for(placement):
    return SubclassInfo(
        f"DTensor ({type(placement).__name__})",
        from_dense=functools.partial(placed, placement),
        ranks=2,
        ignore=["_spec.mesh", "_spec._hash"],
    )


SHARD, REPLICATE, PARTIAL = map(info_for, (Shard(0), Replicate(), Partial()))
