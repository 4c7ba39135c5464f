CAUGHT_BY = []  # (check id, a broken class, or a function that breaks torch through monkeypatch)


def caught_by(*checks):
    """A check of the module's own area may be named without the area."""

    def register(specimen):
        area = specimen.__module__.rpartition(".")[2]
        CAUGHT_BY.extend(
            (name if "." in name.partition("[")[0] else f"{area}.{name}", specimen)
            for name in checks
        )
        return specimen

    return register
