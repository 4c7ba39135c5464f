"""The only code that says whether two results agree.

``tolerance``    how far apart two numbers may be
``values``       two results that hold only plain tensors
``twins``        all that a step leaves on instances, against the same step on plain twins
``programs``     lines of torch code, run on both
``operators``    the dispatch mode that compares each ATen operator
``state``        the attributes of two instances
``round_trips``  an instance and its copy
"""
