"""Calls for the handlers that a class has, made up and tried.

``choices``   the values that an argument can take beside an instance
``products``  how the shapes of a product's operands hang together
``composing`` a call from a handler's signature and one choice for each argument
``attempts``  one call, against its dense twin
``steering``  which calls to try
``pool``      the instances to try them on
``witnesses`` the few calls that show a handler's mistakes
``diverging`` the configurations in which the class's code takes another path
"""
