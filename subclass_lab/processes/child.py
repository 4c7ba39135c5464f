"""A worker, from the inside."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from subclass_lab.processes.stops import RemoteError
from subclass_lab.results import LabError

parent: Any = None  # in a worker, the connection to the process that started it
count_collectives: Callable[[], int] | None = None  # in a rank, those that it has begun


class Position(NamedTuple):
    """``place`` stays the same for as long as a worker is in one call of C++ code."""

    place: int
    collectives: int


def is_ctrl_c(error: BaseException) -> bool:
    """No terminal reaches a worker, so there it is the subject that raised it."""
    return isinstance(error, KeyboardInterrupt) and parent is None


def serve(
    connection: Any,
    questions: Any,
    stacks: Path,
    environ: dict[str, str],
    factory: Callable[..., Any],
    args: Any,
) -> None:
    global parent
    parent = connection
    os.environ.update(environ)  # the fork server's is as old as the server
    gc.enable()  # in case the fork server's preload broke off
    _isolate(stacks)
    asked = questions, threading.get_ident()
    threading.Thread(target=_tell_the_position, args=asked, daemon=True).start()
    host = None
    while True:
        try:
            method, call_args = pickle.loads(connection.recv_bytes())
        except (EOFError, OSError):  # the parent is gone
            shutil.rmtree(stacks.parent, ignore_errors=True)
            return
        try:
            host = host or factory(*args)
            reply = pickle.dumps(("returned", getattr(host, method)(*call_args)))
        except LabError as error:
            reply = pickle.dumps(("raised", error))
        except BaseException:
            reply = pickle.dumps(("raised", RemoteError(traceback.format_exc())))
        connection.send_bytes(reply)


def _tell_the_position(questions: Any, thread: int) -> None:
    with contextlib.suppress(EOFError, OSError):
        while questions.recv():
            questions.send(_position_of(thread))


def _position_of(thread: int) -> Position:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    place = hash(tuple((id(frame.f_code), frame.f_lasti) for frame, _ in frames))
    return Position(place, count_collectives() if count_collectives else 0)


def _isolate(stacks: Path) -> None:
    multiprocessing.current_process().daemon = False  # or it could not start a DataLoader
    tempfile.tempdir = str(stacks.parent)  # removed by the parent, even after a crash
    silence = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(silence, descriptor)
    dumps = os.open(stacks, os.O_WRONLY | os.O_APPEND)
    faulthandler.enable(dumps)
    if sys.platform != "win32":
        import resource

        os.setsid()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.register(signal.SIGUSR1, dumps)
        threading.Thread(target=_die_with_parent, args=[stacks.parent], daemon=True).start()


def _die_with_parent(scratch: Path) -> None:
    if starter := multiprocessing.parent_process():
        starter.join()
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)
