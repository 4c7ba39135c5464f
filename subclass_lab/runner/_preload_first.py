"""Imported by the fork server before torch, whose import spends a fifth of its time collecting."""

import gc

gc.disable()
