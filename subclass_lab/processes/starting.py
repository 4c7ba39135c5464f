"""How a child starts: from the lab's own fork server, as a fork of this process, or afresh."""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

CAN_FORK = "fork" in multiprocessing.get_all_start_methods()
# A clean fork server starts a child in milliseconds; spawn pays for importing torch each time.
START_METHOD = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"

USUAL, FORK = "", "fork"  # the origin of most workers; and this very process
# A new fork server imports these modules. It can be told more only through its environment.
PRELOAD: list[str] = []
PARTS_TO_PRELOAD = "SUBCLASS_LAB_PRELOAD"
USUAL_PARTS: list[str] = []
HIDE_THE_GPUS = "-gpus"  # a part, which comes first
# Windows drops a variable that is empty.
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
_lock = threading.Lock()


def started(
    target: Callable[..., None], args: tuple[Any, ...], origin: str, sees_gpus: bool
) -> Any:
    """Any other ``origin`` is the parts that a fork server of its own preloads."""
    context: Any = multiprocessing.get_context("fork" if origin == FORK else START_METHOD)
    process = context.Process(target=target, args=args, daemon=True)
    about_threads = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
    with _lock, about_threads if origin == FORK else _apart_from_the_users(origin, sees_gpus):
        process.start()
    return process


@contextlib.contextmanager
def _apart_from_the_users(origin: str, sees_gpus: bool) -> Iterator[None]:
    """Keep their script from running again in the child, and their fork server as they set it."""
    with contextlib.ExitStack() as undo:
        undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = types.ModuleType("__main__")
        if START_METHOD == "forkserver":
            from multiprocessing import forkserver

            server = _own_fork_server(origin, sees_gpus)
            server.set_forkserver_preload(PRELOAD)
            parts = origin or " ".join(USUAL_PARTS)
            os.environ[PARTS_TO_PRELOAD] = parts if sees_gpus else f"{HIDE_THE_GPUS} {parts}"
            undo.callback(os.environ.pop, PARTS_TO_PRELOAD)
            name = "connect_to_new_process"
            undo.callback(setattr, forkserver, name, getattr(forkserver, name))
            setattr(forkserver, name, getattr(server, name))
        yield


@functools.cache
def _own_fork_server(origin: str, sees_gpus: bool) -> Any:
    from multiprocessing import forkserver

    return forkserver.ForkServer()


def stop_forking() -> None:
    """For a fork server that has touched an accelerator after all."""
    global START_METHOD
    START_METHOD = "spawn"
