"""The ways in which a control follows its subject, since each meets other faults of torch.

Torch's docs ask for none of them. They are plain data, so that the runner needs no torch.
"""

MIRRORS_BITS = ("mirrors_bits", True)  # a wrapper that has its inner tensor's conjugate bits
IS_A_VIEW = ("is_a_view", True)  # built with as_subclass
FORWARDS = ("forwards", True)  # its __torch_function__ hands every call to an attribute
BREAKS_GRAPHS = ("breaks_graphs", True)  # its __torch_function__ cuts a compiled graph in two
CALLS_DIRECTLY = ("calls_directly", True)  # its __torch_function__ does not call torch's
