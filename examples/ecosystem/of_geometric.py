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


def sorted_edges(dense, order="row", is_undirected=False):
    half = dense[:, : dense.shape[1] // 2]
    edges = torch.cat([half, half.flip(0)], 1) if is_undirected else dense
    edges = edges[:, edges[int(order == "col")].argsort(stable=True)]
    flags = {"sort_order": order, "is_undirected": is_undirected}
    return EdgeIndex(edges, sparse_size=(NODES, NODES), **flags).fill_cache_()


EDGES = SubclassInfo(
    "EdgeIndex",
    from_dense=sorted_edges,
    options={"order": ["row", "col"], "is_undirected": [False, True]},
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
