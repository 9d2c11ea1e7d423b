"""Each test runs against a folder, and against a real S3 server on loopback."""

import runpy
import shutil
import uuid
from importlib.util import find_spec

import pytest

from support import ROOT, SkippedModule


def pytest_pycollect_makemodule(module_path, parent):
    is_ready = find_spec("fsspec") and find_spec("torch")
    return None if is_ready else SkippedModule.because("needs the torch and s3 extras", module_path, parent)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    if not (shutil.which("weed") and find_spec("s3fs")):
        pytest.skip("needs the s3 extra and SeaweedFS: micromamba create -p DIR -c conda-forge seaweedfs")
    import fsspec

    store = runpy.run_path(str(ROOT / "benchmarks" / "object_store.py"))["ObjectStore"](
        tmp_path_factory.mktemp("s3")
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setitem(fsspec.config.conf, "s3", dict(store.options))
        try:
            store.start()
            yield
        finally:
            store.kill()


@pytest.fixture(params=["folder", "s3"])
def url(request, tmp_path):
    if request.param == "folder":
        return (tmp_path / "mirror").as_uri()
    request.getfixturevalue("s3")
    return f"s3://runs/{uuid.uuid4().hex}"
