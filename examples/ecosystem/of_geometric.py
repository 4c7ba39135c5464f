"""torch_geometric's indexes. ``use`` reads their caches, which is where a stale one shows."""

import torch
from torch_geometric import EdgeIndex, HashTensor, Index

from subclass_lab import SubclassInfo

NODES = 10

INDEX = SubclassInfo(
    "Index",
    from_dense=lambda dense: Index(dense.sort().values, dim_size=NODES, is_sorted=True),
    use=Index.get_indptr,
    shapes=[(6,)],
    dtypes=[torch.int64],
)


def sorted_by_row(dense):
    edges = dense[:, dense[0].argsort(stable=True)]
    return EdgeIndex(edges, sparse_size=(NODES, NODES), sort_order="row").fill_cache_()


EDGES = SubclassInfo(
    "EdgeIndex",
    from_dense=sorted_by_row,
    use=lambda edges: (edges.get_csr(), edges.get_csc()),
    shapes=[(2, 6)],
    dtypes=[torch.int64],
)


def keys(count):
    return 50 + 7 * torch.arange(count)


HASH = SubclassInfo(
    "HashTensor",
    closed_under_ops=False,
    from_dense=lambda dense: HashTensor(keys(len(dense)), dense),
    use=lambda table: table[keys(len(table))],
)
