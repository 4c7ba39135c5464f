"""The accepted results of a project, and how a run differs from them. No torch.

``globs``      id globs: matching them, and writing few of them for many cells
``entries``    what an entry says
``document``   the TOML file, with its comments
``comparing``  a run against the file
``updating``   the file after a run
"""
