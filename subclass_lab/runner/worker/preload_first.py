"""Imported by the fork server alone, before torch."""

import atexit
import gc
import os

from subclass_lab.runner.worker import give_tqdm_a_thread_lock

gc.disable()  # torch's import would spend much of its time collecting
# Runs last. Tearing torch down is slow, and some builds then print the frozen objects as leaks.
atexit.register(os._exit, 0)
give_tqdm_a_thread_lock()
