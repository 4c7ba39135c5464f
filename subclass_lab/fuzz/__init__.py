"""Search for faults that need a sequence of steps.

``program``    steps as plain data, and the ones that there are; no torch
``shrinking``  from a failing program to a short one; no torch
``pool``       runs a step on instances and on their plain twins
``oracle``     what must agree afterwards
``machine``    the Hypothesis state machine that picks the steps
``script``     a program as a plain torch script
"""
