"""The only code that says whether two results agree.

``calls``        a call against its dense twin; start reading there
``twins``        all that differs after such a call
``allowances``   what may excuse that; ``following`` is one of them
``operators``    what is special about each operator
``programs``     lines of torch code, as calls
``values``       two results that hold only plain tensors
``tolerance``    how far apart two numbers may be
``encodings``    whether a difference is the rounding of a lossy format
``growth``       whether a call would exhaust memory
``tangents``     whether a custom operator is what loses a forward-mode derivative
``state``        the attributes of two instances
``combining``    the attributes of a result, against those of operands that differ
``memory``       the tensors that are alive after a loop, against those before it
``round_trips``  an instance and its copy
"""
