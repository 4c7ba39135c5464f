"""The parent's side of a run. All that runs in a child is in ``worker``.

``plan``       the targets and cells of a run
``scheduler``  hands ``jobs`` to ``executors``, which own the worker processes
``controls``   the executors of the controls; ``idle`` ends those that wait too long
``scripts``    gets a script for each finding, and saves it
"""
