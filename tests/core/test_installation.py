"""The command that adds an extra follows from how the project was installed. `nox -s package` runs it."""

import json
import shlex
import sys
from importlib.util import find_spec

import pytest

from support import ROOT, run_python
from unified_trainer.utils import installation
from unified_trainer.utils.errors import install_command

METADATA = """\
Name: unified-trainer
Version: 7.0
Requires-Dist: numpy>=2.0
Requires-Dist: jax[cuda13]; extra == 'jax-cuda'
Requires-Dist: jax<0.12.2,>=0.10; extra == 'jax'
Requires-Dist: mlx[cpu]>=0.32.3; (sys_platform == 'linux') and extra == 'mlx'
"""
PACKAGES = ["jax<0.12.2,>=0.10", "mlx[cpu]>=0.32.3; (sys_platform == 'linux')"]
GIT = {"vcs_info": {"vcs": "git", "commit_id": "0a1b", "requested_revision": "main"}}


def arguments_of(command):
    words = shlex.split(command.strip("`"))
    return words[words.index(sys.executable) + 1 :] if words[0] == "uv" else words[4:]


@pytest.fixture
def installed_from(tmp_path, monkeypatch):
    def install(record):
        (folder := tmp_path / "unified_trainer-7.0.dist-info").mkdir(exist_ok=True)
        (folder / "METADATA").write_text(METADATA)
        if record:
            (folder / "direct_url.json").write_text(json.dumps(record))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(installation, "_source_project", lambda: None)
        return arguments_of(install_command("jax,mlx"))

    return install


def test_a_source_tree_is_named_by_its_path():
    assert arguments_of(install_command("hf")) == ["-e", f"{ROOT}[hf]"]


@pytest.mark.parametrize(
    ("record", "url"),
    [
        ({"url": "https://me:secret@example.org:8/a.git", **GIT}, "git+https://example.org:8/a.git@0a1b"),
        ({"url": "https://secret@example.org/a.git", **GIT}, "git+https://example.org/a.git@0a1b"),
        ({"url": "ssh://git:secret@example.org/a.git", **GIT}, "git+ssh://git@example.org/a.git@0a1b"),
        (
            {"url": "https://example.org/a.zip", "subdirectory": "b"},
            "https://example.org/a.zip#subdirectory=b",
        ),
    ],
)
def test_a_url_keeps_its_commit_and_loses_its_credentials(installed_from, record, url):
    assert installed_from(record) == [f"unified-trainer[jax,mlx] @ {url}"]


def test_a_folder_is_named_while_it_exists(installed_from, tmp_path):
    (folder := tmp_path / "it's a folder").mkdir()
    record = {"url": folder.as_uri(), "dir_info": {}}
    assert installed_from(record) == [f"unified-trainer[jax,mlx] @ {folder.as_uri()}"]
    folder.rmdir()
    assert installed_from(record) == PACKAGES


@pytest.mark.parametrize("record", [None, {"url": "https://example.org/a.whl?signature=secret"}])
def test_without_a_source_the_packages_themselves_are_named(installed_from, record):
    assert installed_from(record) == PACKAGES
    assert installation.version() == "7.0"


def test_an_environment_without_pip_gets_the_command_of_uv(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    expected = ["uv", "pip", "install", "--python", sys.executable, "a>=1"]
    assert shlex.split(installation.pip_command("install", "a>=1")) == expected


def test_a_hint_leaves_setuptools_fit_to_import():
    """`torch.compile` imports it late. Its shim of distutils turns itself off if it is asked for pip."""
    if not find_spec("setuptools"):
        pytest.skip("needs setuptools")
    hint = "from unified_trainer.utils.installation import pip_command; pip_command('install', 'a')"
    done = run_python("-c", f"{hint}; import setuptools")
    assert done.returncode == 0, done.stderr
