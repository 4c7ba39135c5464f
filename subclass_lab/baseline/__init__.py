"""Whether a result is known, new, worse, lost or fixed. No torch.

``globs``      id globs: matching them, and writing few of them for many cells
``entries``    what an entry of a baseline says
``document``   the TOML file, with its comments
``comparing``  a run against the file
``updating``   the file after a run
``expected``   a run against the ``expected_failures`` of an info
``diffing``    a run against another run
"""
