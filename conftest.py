import pytest

pytest_plugins = ["pytester", "subclass_lab.pytest_plugin"]


@pytest.fixture(autouse=True)
def seeded():
    from subclass_lab.checks._subject import seed_everything

    seed_everything(0)


def pytest_sessionstart():
    import torch

    torch.set_num_threads(1)  # the tensors are tiny, and the tests run side by side
