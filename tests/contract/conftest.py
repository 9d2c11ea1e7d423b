import pytest


@pytest.fixture(autouse=True)
def on_every_backend(backend):
    """Each test in this folder runs once for each backend, also if it asks only for `runs`."""
