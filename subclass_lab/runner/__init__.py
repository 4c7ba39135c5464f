"""The parent's side of a run. All that runs in a child is in ``worker``.

``plan``       the targets and cells of a run
``scheduler``  hands ``jobs`` to ``executors``, which own the worker processes
``blame``      turns an outcome into a result, by asking a control
``scripts``    gets a script for each finding, and saves it
"""
