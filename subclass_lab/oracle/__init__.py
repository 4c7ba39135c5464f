"""The only code that says whether two results agree.

``tolerance``    how far apart two numbers may be
``values``       two results that hold only plain tensors
``encodings``    whether a difference is the rounding of a lossy format
``twins``        all that a step leaves on instances, against the same step on plain twins
``following``    the same over several steps, each of which a lossy class rounds
``programs``     lines of torch code, run on both
``operators``    each operator on the way, to find the first that goes wrong
``traces``       copies of one call of a watched program
``allowances``   why such a call may differ from its twin's
``calls``        the verdict on it
``state``        the attributes of two instances
``combining``    the attributes of a result, against those of operands that differ
``memory``       the tensors that are alive after a loop, against those before it
``round_trips``  an instance and its copy
"""
