"""Search for faults that need a sequence of steps.

``search``     the parent's side: batches, and which of their failures to report; no torch
``program``    steps as plain data, and the ones that there are; no torch
``shrinking``  from a failing program to a short one; no torch
``worker``     the child's side, which uses the rest
``machine``    the Hypothesis state machine that picks the steps
``pool``       runs a step on instances and on their plain twins
``agreement``  what the oracle is asked to compare afterwards
``script``     a program as a plain torch script
"""
