"""Every private or version-dependent torch call, once, with its reason.

``shell``     reading and making the C++ side of a tensor without running its class's code
``files``     torch's serialization internals
``dispatch``  what a ``__torch_dispatch__`` handler needs
``modules``   the private side of modules and of writes
``modes``     global and thread-local state
``compiler``  the private side of ``torch.compile``
``distributed``  process groups, and collectives
``accelerators``  real devices, and forks that can still use them
``simulated``  a second device on the CPU
``randomness``  the default generator of each device
``opinfo``    torch's operator database
``lookup``    what happens when one of these has gone
"""
