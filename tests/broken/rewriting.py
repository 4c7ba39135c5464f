from sound import Measured


class Rewriting(Measured):
    """Computes the operators in ``rewrites``, by name, in a way of its own."""

    rewrites = {}

    @classmethod
    def compute(cls, func, args, kwargs):
        rewrite = cls.rewrites.get(func.overloadpacket.__name__)
        return rewrite(func, *args, **kwargs) if rewrite else func(*args, **kwargs)


def on_a_copy(func, first, *args, **kwargs):
    return func(first.clone(), *args, **kwargs)


def without_keywords(func, *args, **kwargs):
    return func(*args)
