"""Child processes, for the runner and for cross-process checks. No torch.

``worker``    one child, which hosts an object; ``child`` is its own side
``group``     several, as the ranks of a process group
``starting``  the fork server
``stops``     a crash, a hang, or an exception over there
"""
