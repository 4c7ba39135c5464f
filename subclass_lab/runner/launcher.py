"""The lines with which a script starts its own ranks."""

from subclass_lab.vocabulary.areas import BACKENDS, LOOPBACKS, SIMULATED

_HEAD = """\
import os
import subprocess
import sys
import tempfile
import time

if "RANK" not in os.environ:  # run this file once for each rank, until all end or one fails
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STORE"] = os.path.join(folder, "store")
        if loopback := {loopbacks!r}.get(sys.platform):
            os.environ["GLOO_SOCKET_IFNAME"] = loopback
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
_OPENING = {
    "cuda": 'torch.cuda.set_device(int(os.environ["RANK"]))\n',
    SIMULATED: "simulated_device()\n",
}
_LEAVING = "torch.distributed.barrier()\ntorch.distributed.destroy_process_group()\n"


def on_ranks(script: str, count: int, device: str) -> str:
    """``script`` is what each rank runs."""
    definitions, _, steps = script.rpartition("\n\n\n")
    if "\nimport torch\n" not in f"\n{definitions}\n":
        definitions = f"import torch\n{definitions}"
    kind = device.partition(":")[0]
    head = _HEAD.format(count=count, loopbacks=LOOPBACKS)
    joining = _OPENING.get(kind, "") + _JOINING.format(count=count, backend=BACKENDS[kind])
    return f"{head}{definitions}\n\n\n{joining}{steps.replace(_OPENING[SIMULATED], '')}{_LEAVING}"
