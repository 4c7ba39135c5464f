"""Turn a failing check into a plain torch script.

The check's own source is run again by a small interpreter. Whatever it does to tensors becomes a
step of a script; the lab's bookkeeping does not. The steps that the failure does not need are then
dropped, and the script is run to see that it fails as the check did.

``script``       the steps, and which of them an ending needs
``layout``       steps to readable text
``sources``      the syntax and scope of the lab's own functions
``recording``    the script so far, and the code for each value
``quoting``      callbacks and classes, which torch calls and so are copied whole
``interpreter``  runs a check
``endings``      the assertion that states a violation
``stand_ins``    what the lab's helpers look like in a script
``writer``       puts it together
"""
