"""The lines with which a script starts its own ranks."""

import sys

_HEAD = """\
import os
import subprocess
import sys
import tempfile
import time

if "RANK" not in os.environ:  # run this file once for each rank, until all end or one fails
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STORE"] = os.path.join(folder, "store")
        os.environ["GLOO_SOCKET_IFNAME"] = {loopback!r}
        places = [os.environ | {{"RANK": str(rank)}} for rank in range({count})]
        ranks = [subprocess.Popen([sys.executable, __file__], env=env) for env in places]
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.1)
        for rank in ranks:
            rank.kill()
    sys.exit(any(statuses))

"""
_JOINING = """\
rank, store = int(os.environ["RANK"]), torch.distributed.FileStore(os.environ["STORE"], {count})
torch.distributed.init_process_group({backend!r}, store=store, rank=rank, world_size={count})
"""
_OWN_GPU = 'torch.cuda.set_device(int(os.environ["RANK"]))\n'
_LEAVING = "torch.distributed.barrier()\ntorch.distributed.destroy_process_group()\n"


def on_ranks(script: str, count: int, device: str) -> str:
    """``script`` is what each rank runs."""
    definitions, _, steps = script.rpartition("\n\n\n")
    if "\nimport torch\n" not in f"\n{definitions}\n":
        definitions = f"import torch\n{definitions}"
    is_cuda = device.startswith("cuda")
    head = _HEAD.format(count=count, loopback="lo0" if sys.platform == "darwin" else "lo")
    joining = _JOINING.format(count=count, backend="cpu:gloo,cuda:nccl" if is_cuda else "gloo")
    return f"{head}{definitions}\n\n\n{_OWN_GPU * is_cuda}{joining}{steps}{_LEAVING}"
