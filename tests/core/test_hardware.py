"""An accelerator that is present but unused, on machines made of a few files and a stand-in driver."""

import os
import shutil
import subprocess
import sys

import pytest

from support import run_python
from unified_trainer.utils import hardware

GPU, TPU = ("0x10de", "0x2330", "0x030200"), ("0x1ae0", "0x0063", "0xff0000")
NETWORK_CARD, AUDIO = ("0x1ae0", "0x0042", "0x020000"), ("0x10de", "0x22ba", "0x040300")

ON_THAT_MACHINE = """
import pathlib, sys, urllib.request
from unified_trainer.plugins import backends
from unified_trainer.utils import hardware
hardware._ROOT = pathlib.Path(sys.argv[1])
backends.all_backends()
sys.path[:] = [sys.argv[1], *(folder for folder in sys.path if "-packages" not in folder)]
for backend in backends.installed_backends():
    print(backend.name, backend.extra(), backend.known_obstacle())
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """A folder with a `libcuda.so.1` that reports the version in the environment."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    folder = tmp_path_factory.mktemp("driver")
    source = '#include <stdlib.h>\nint cuDriverGetVersion(int *n) { *n = atoi(getenv("DRIVER")); return 0; }'
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def pci(*devices):
    return {
        f"sys/bus/pci/devices/{index}/{name}": f"{value}\n"
        for index, device in enumerate(devices)
        for name, value in zip(("vendor", "device", "class"), device, strict=True)
    }


def torch_for(cuda):
    return {"torch/version.py": f"__version__ = '2.13.0'\ncuda: Optional[str] = {cuda!r}\nhip = None\n"}


@pytest.fixture
def machine(tmp_path, driver):
    """Return each backend's extra and obstacle, in the order that `auto` prefers, with CPU builds of all."""

    def describe(files, cuda=13000, **variables):
        modules = {
            f"{name}/__init__.py": "" for name in ("jax", "flax", "optax", "torch", "lightning", "mlx")
        }
        write(tmp_path, modules | torch_for(None) | files)
        hiding = ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS", "TPU_LIBRARY_PATH")
        environment = {name: value for name, value in os.environ.items() if name not in hiding}
        environment |= {"LD_LIBRARY_PATH": str(driver), "DRIVER": str(cuda), **variables}
        done = run_python("-c", ON_THAT_MACHINE, tmp_path, env=environment)
        assert done.returncode == 0, done.stderr
        return dict(line.split(" ", 1) for line in done.stdout.splitlines())

    return describe


NODE = {"dev/nvidia3": ""}
JAX_13 = {"jax_cuda13_plugin/__init__.py": "", "jax_plugins/xla_cuda13/__init__.py": ""}


def test_builds_for_the_cpu_are_named_with_their_fix(machine):
    found = machine(NODE | pci(GPU))
    assert found["jax"].startswith("jax-cuda jax does not use this machine's NVIDIA GPU: JAX's support")
    assert "[jax-cuda]" in found["jax"]
    assert all("without CUDA" in found[name] for name in ("torch", "lightning", "mlx"))
    assert "uninstall" in found["torch"] and "[torch]" in found["torch"]
    assert "mlx-cpu" in found["mlx"] and "mlx[cuda13]" in found["mlx"]


def test_a_driver_that_is_too_old_for_a_build_lets_auto_prefer_another(machine):
    mlx = {"mlx_cuda_12-0.32.5.dist-info/METADATA": "Name: mlx-cuda-12\n"}
    found = machine({"dev/dxg": ""} | JAX_13 | torch_for("13.0") | mlx, cuda=12080)
    assert next(iter(found.items())) == ("mlx", "mlx None")
    assert all("CUDA 13, but the driver runs only CUDA 12" in found[name] for name in ("jax", "torch"))
    assert "[jax-cuda12]" in found["jax"]


def test_a_variable_that_hides_the_gpu_is_named(machine):
    files = NODE | JAX_13 | torch_for("12.6")
    found = machine(files, JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="GPU-12ab")
    assert list(found)[:3] == ["torch", "lightning", "jax"]
    assert found["torch"] == "torch None" and "JAX_PLATFORMS is 'cpu'" in found["jax"]
    found = machine(files, CUDA_VISIBLE_DEVICES="-1")
    assert all("CUDA_VISIBLE_DEVICES is '-1'" in line for line in found.values())


def test_a_tpu_needs_jax_with_its_library(machine):
    found = machine(pci(NETWORK_CARD, TPU))
    assert "libtpu is not installed" in found["jax"] and "[jax-tpu]" in found["jax"]
    assert "Choose jax" in found["torch"]


def test_other_devices_of_those_makers_are_no_accelerator_and_a_gpu_needs_its_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "_ROOT", tmp_path)
    write(tmp_path, pci(NETWORK_CARD, AUDIO) | {"sys/bus/pci/devices/unreadable/vendor": ""})
    assert hardware.find_accelerator.__wrapped__() is None
    write(tmp_path, pci(GPU))
    assert "Install NVIDIA's driver" in hardware.find_accelerator.__wrapped__().obstacle


def test_apple_silicon_is_recognised_under_rosetta_too():
    kernel = "Darwin Kernel Version 24.5.0: root:xnu-11417.121.6~2/RELEASE_"
    assert hardware._apple_gpu("arm64", kernel + "ARM64_T6000") == hardware.Accelerator("Apple GPU")
    assert "Rosetta" in hardware._apple_gpu("x86_64", kernel + "ARM64_T6000").obstacle
    assert hardware._apple_gpu("x86_64", kernel + "X86_64") is None
