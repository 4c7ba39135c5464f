"""Turn a failing check into a plain torch script.

The check's own source is run again by a small interpreter. Whatever it does to tensors becomes a
step of a script; the lab's bookkeeping does not. The steps that the failure does not need are then
dropped, and the script is run to see that it fails as the check did.

Where that cannot be done, ``drafting`` writes a short script that reruns the cell. Nothing here
imports a check: a helper that needs special treatment says so itself, see ``_script_forms``.

``writer`` puts it together; start reading there.
"""
