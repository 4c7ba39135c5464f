"""Imported by the fork server alone, before torch."""

import atexit
import gc
import os

gc.disable()  # torch's import would spend much of its time collecting
# Runs last. Tearing torch down is slow, and some builds then print the frozen objects as leaks.
atexit.register(os._exit, 0)
