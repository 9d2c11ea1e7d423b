import os

import pytest

from kits import INSTALLED, Kit

collect_ignore_glob = [f"test_{name}_*.py" for name in ("jax", "mlx", "torch") if name not in INSTALLED]
if INSTALLED == ["jax"]:
    collect_ignore_glob.append("test_fit*.py")


@pytest.fixture(params=[name for name in INSTALLED if name != "jax"])
def kit(request):
    return Kit(request.param)


@pytest.fixture
def with_helpers(request):
    """The environment for a process that imports the tests' helpers."""
    paths = [str(request.config.rootpath / "tests"), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
