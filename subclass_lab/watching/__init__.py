"""Follow a user's own program, and compare each operator on a subclass with its dense twin.

``session``    ``watch`` itself, and its report
``observer``   what happens around each call of a handler
``sampling``   which calls are compared
``traces``     copies of what a call took and gave; ``comparing`` hands them to the oracle
``reading``    the values of instances
``findings``   a flaw as a result, and its script
``program``    running a script under a watch
"""
