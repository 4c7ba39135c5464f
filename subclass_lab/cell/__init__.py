"""A running cell.

``ledger``    the evidence that it gathers
``signals``   how it ends when it does not pass
``thrown``    an exception, as data
``location``  the user's line in a stack; no torch
"""
