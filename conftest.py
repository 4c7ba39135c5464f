import gc

import pytest

pytest_plugins = ["pytester", "subclass_lab.pytest_plugin"]


@pytest.fixture(autouse=True)
def seeded():
    from subclass_lab.subject.instances import seed_everything

    seed_everything(0)


def pytest_sessionstart():
    import torch

    from subclass_lab.runner.executors import preload_for

    preload_for([], [])  # whichever test starts the fork server, later ones run every area
    torch.set_num_threads(1)  # the tensors are tiny, and the tests run side by side


def pytest_collection_finish():
    gc.freeze()  # the checks for leaks collect often, and need not look at torch and every test
