"""Turn a failing check into a plain torch script.

The check's own source is run again by a small interpreter. Whatever it does to tensors becomes a
step of a script; the lab's bookkeeping does not. The steps that the failure does not need are then
dropped, and the script is run to see that it fails as the check did.

``writer`` puts it together; start reading there.
"""
