"""A child process, as its parent sees it.

A worker hosts one object and answers calls to its methods. It leads its own process group, so
killing it kills whatever it started, and it can say where it crashed or hangs.
"""

import contextlib
import multiprocessing
import os
import pickle
import re
import signal
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from subclass_lab.processes import child, starting
from subclass_lab.processes.stops import Died, Outgrew, RemoteError, TimedOut
from subclass_lab.results import LabError
from subclass_lab.vocabulary.outcomes import Frame, Stack

_STACK_SIGNAL = getattr(signal, "SIGUSR1", None)
_SAMPLE_SECONDS = 0.05
_SAMPLES_TO_AGREE = 3
_ANSWER_SECONDS = 0.25
_CHILD_SECONDS = 600.0
# How much one call may grow its process, well before the system would start to kill at random.
MOST_GROWTH = min(4 * 2**30, psutil.virtual_memory().total // 4)


IsStuck = Callable[[Stack], bool]
Pulse = Callable[[], object]


class Worker:
    """Hosts ``factory(*args)``. In a FORK, neither needs to be picklable.

    Much of torch opens a GPU just because it is there, so only ``sees_gpus`` shows it one.
    """

    def __init__(
        self,
        factory: Callable[..., Any],
        *args: Any,
        origin: str = starting.USUAL,
        sees_gpus: bool = False,
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="lab-", ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name)  # removed with it
        self._stacks = self.folder / "stacks"
        self._stacks.touch()
        self._helper: Worker | None = None
        self._closed, self._sees_gpus = False, sees_gpus
        self._connection, theirs = multiprocessing.Pipe()
        self._questions, asked = multiprocessing.Pipe()
        environ = dict(os.environ) | ({} if sees_gpus else starting.NO_GPUS)
        given = theirs, asked, self._stacks, environ, factory, args
        self._process = starting.started(child.serve, given, origin, sees_gpus)
        theirs.close()
        asked.close()

    def call(
        self,
        method: str,
        *args: Any,
        timeout: float | None,
        is_stuck: IsStuck | None = None,
        helper_allowance: float = 0,
        pulse: Pulse | None = None,
    ) -> Any:
        """Raises Died, TimedOut, LabError or RemoteError. ``is_stuck`` can end the wait early.

        A process that the call asks for gets ``helper_allowance`` more seconds, for its imports.
        The time limit starts again whenever ``pulse`` returns something new.
        """
        self._send((method, args))
        while True:
            self._wait(timeout, is_stuck, pulse)
            try:
                tag, value = pickle.loads(self._connection.recv_bytes())
            except (EOFError, OSError):
                raise self._death() from None
            if tag == "returned":
                return value
            if tag == "raised":
                raise value
            self._send(self._run_helper(value, timeout and timeout + helper_allowance))

    def _send(self, message: Any) -> None:
        try:
            self._connection.send_bytes(pickle.dumps(message))
        except OSError:
            raise self._death() from None

    def _run_helper(self, job: bytes, timeout: float | None) -> tuple[bytes | None, Any]:
        self._helper = Worker(_PickledCall, job, sees_gpus=self._sees_gpus)
        try:
            return self._helper.call("run", timeout=timeout), None
        except (Died, TimedOut, LabError, RemoteError) as error:
            return None, error
        finally:
            self._helper.close()

    def _wait(self, timeout: float | None, is_stuck: IsStuck | None, pulse: Pulse | None) -> None:
        deadline = time.monotonic() + (timeout or float("inf"))
        same: list[Stack] = []
        size_at_first, beat = 0, None
        while True:
            if pulse and beat != (beat := pulse()):
                deadline, same = time.monotonic() + (timeout or float("inf")), []
            left = deadline - time.monotonic()
            watched = [self._connection, self._process.sentinel]
            ready = wait(watched, max(0, min(left, _SAMPLE_SECONDS)))
            if self._connection in ready:
                return
            if ready:
                raise self._death()
            if left <= 0:
                raise TimedOut(timeout or 0, self._sample_stack())
            size_at_first = size_at_first or self._size()
            if timeout and self._size() - size_at_first > MOST_GROWTH:
                stack = self._sample_stack()
                self.kill()
                raise Outgrew(
                    f"took more than {MOST_GROWTH / 2**30:.2g} GiB, and was stopped", stack
                )
            if is_stuck:
                stack = self._sample_stack()
                # The innermost line may move, in a busy loop; its callers may not.
                same = [*same, stack] if is_stuck(stack) else []
                same = [sample for sample in same if sample[1:] == stack[1:]]
                if len(same) == _SAMPLES_TO_AGREE:
                    raise TimedOut(timeout or 0, stack)

    def position(self) -> child.Position | None:
        """None if it does not say."""
        with contextlib.suppress(EOFError, OSError):
            self._questions.send(True)
            if self._questions.poll(_ANSWER_SECONDS):
                return self._questions.recv()
        return None

    def _size(self) -> int:
        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.Error:
            return 0

    def _sample_stack(self) -> Stack:
        if _STACK_SIGNAL is None:
            return ()
        with contextlib.suppress(OSError):
            self._stacks.write_bytes(b"")
            os.kill(self._process.pid, _STACK_SIGNAL)
        for _ in range(80):
            time.sleep(0.005)
            if stack := self._dumped_stack():
                return stack
        return ()

    def _dumped_stack(self) -> Stack:
        return stack_in(self._stacks.read_text(errors="replace"))

    def _death(self) -> Died:
        self._process.join(2)
        code = self._process.exitcode
        if code is not None and code < 0:
            return Died(f"was killed by {signal.Signals(-code).name}", self._dumped_stack())
        return Died(f"exited with status {code}", ())

    def kill(self) -> None:
        """Safe from any thread; a call in progress raises Died."""
        if self._helper:
            self._helper.kill()
        if not self._closed:
            with contextlib.suppress(OSError, psutil.Error):
                _kill_what_it_started(self._process.pid)
            self._process.kill()

    def close(self) -> None:
        self.kill()
        self._closed = True
        self._process.join()
        self._connection.close()
        self._questions.close()
        self._scratch.cleanup()


def _kill_what_it_started(pid: int) -> None:
    if hasattr(os, "killpg"):
        os.killpg(pid, signal.SIGKILL)
    else:  # Windows has no process groups
        for started in psutil.Process(pid).children(recursive=True):
            started.kill()


def stack_in(dump: str) -> Stack:
    """The Python stack in faulthandler's latest dump. From Python 3.14, a C stack follows it."""
    text = re.split(r"(?m)^(?:Current thread 0x|Stack \()", dump)[-1].partition("\n\n")[0]
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', text)
    return tuple(Frame(file, int(line), function) for file, line, function in frames)


def call_in_fresh_process(function: Callable[..., Any], on_a_gpu: bool, *args: Any) -> Any:
    """Call ``function`` in a process that has not imported the subject."""
    job = pickle.dumps((function, args))
    if child.parent is None:
        with contextlib.closing(Worker(_PickledCall, job, sees_gpus=on_a_gpu)) as worker:
            return pickle.loads(worker.call("run", timeout=_CHILD_SECONDS))
    # A worker would need a fork server of its own, and a second import of torch.
    child.parent.send_bytes(pickle.dumps(("helper", job)))
    result, error = pickle.loads(child.parent.recv_bytes())
    if error is not None:
        raise error
    return pickle.loads(result)


class _PickledCall:
    """Carries a call and its result as bytes, so that a go-between need not import torch."""

    def __init__(self, job: bytes) -> None:
        self._job = job

    def run(self) -> bytes:
        function, args = pickle.loads(self._job)
        return pickle.dumps(function(*args))
