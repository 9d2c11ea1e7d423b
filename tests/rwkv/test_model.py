"""`RWKV7` as a torch module, and its files beside the `rwkv` package."""

import json
import os
import pickle
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file
from torch.nn import functional as F

from golden import EXPECTED, TOKENS, WEIGHTS_FILE, assert_gradients
from kernel_paths import PATHS, needs_compiler
from support import cli, run_python
from unified_trainer import InputError, load_weights
from unified_trainer.jobs.export.export import export
from unified_trainer_torch.rwkv import RWKV7

IDS = torch.tensor(TOKENS).long()

THROUGH_THE_PACKAGE = """
import json, sys
from rwkv.model import RWKV
logits, _ = RWKV(sys.argv[1].removesuffix(".pth"), "cpu fp32").forward(json.loads(sys.argv[2]), None, True)
print(json.dumps(logits.tolist()))
"""


def logits_and_gradients(model, batch=IDS):
    logits = model(batch)
    F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), IDS[:, 1:].flatten()).backward()
    return logits.detach().float(), {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("path", PATHS, indirect=True)
def test_the_official_logits_and_gradients(path):
    logits, gradients = logits_and_gradients(RWKV7.from_file(WEIGHTS_FILE))
    assert_allclose(logits, EXPECTED["logits"], rtol=0, atol=1e-4)
    assert_gradients(gradients, EXPECTED)


@needs_compiler
def test_the_whole_model_compiles_into_one_graph():
    model = RWKV7.from_file(WEIGHTS_FILE)
    model.compile(fullgraph=True, backend="aot_eager")
    logits, gradients = logits_and_gradients(model)
    assert_allclose(logits, EXPECTED["logits"], rtol=0, atol=1e-4)
    assert_gradients(gradients, EXPECTED)


@pytest.mark.parametrize("path", ["chunked"], indirect=True)
def test_the_chunked_form_has_second_derivatives_and_works_under_torch_func(path):
    """The rows are enough for a norm's kernel, which has neither. float64 never takes one."""
    model, ids = RWKV7.from_file(WEIGHTS_FILE), torch.arange(512).view(16, 32) % 256

    def second_derivative(model):
        weight = model.blocks[0].att.w0
        [first] = torch.autograd.grad(model(ids).square().mean(), weight, create_graph=True)
        return torch.autograd.grad(first.sum(), weight)[0]

    expected = second_derivative(RWKV7.from_file(WEIGHTS_FILE).double())
    assert (second_derivative(model) - expected).norm() < 1e-3 * expected.norm()
    weights = dict(model.named_parameters())
    logits, _ = torch.func.vjp(lambda own: torch.func.functional_call(model, own, ids), weights)
    assert_allclose(logits.detach(), model(ids).detach(), atol=1e-5)


@needs_compiler
def test_the_kernels_refuse_a_second_derivative():
    model = RWKV7.from_file(WEIGHTS_FILE)
    with pytest.raises(
        RuntimeError, match=r"no second derivative\. For RWKV-7, set UNIFIED_TRAINER_WKV7=chunked"
    ):
        torch.autograd.grad(model(IDS).sum(), model.blocks[0].att.w0, create_graph=True)


@needs_compiler
@pytest.mark.parametrize("rows", [1, 5])
def test_the_kernels_refuse_a_cache_of_other_rows(rows):
    model = RWKV7.from_file(WEIGHTS_FILE)
    model(torch.ones(2, 3).long(), cache := model.new_cache())
    with pytest.raises(ValueError, match=rf"cache holds \[2, .* need \[{rows}, "):
        model(torch.ones(rows, 3).long(), cache)


def test_bf16_is_close_and_fp16_is_refused():
    model = RWKV7.from_file(WEIGHTS_FILE)
    with torch.autocast("cpu", torch.bfloat16):
        assert_allclose(model(IDS).detach().float(), EXPECTED["logits"], atol=0.3)
    with torch.autocast("cpu", torch.float16), pytest.raises(ValueError, match="range of fp16"):
        model(IDS)
    assert_allclose(model.bfloat16()(IDS).detach().float(), EXPECTED["logits"], atol=0.5)
    with pytest.raises(ValueError, match="range of fp16"):
        model.half()(IDS)


@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda name, x: (name, x), {}),
        (lambda name, x: (name, x), {"_use_new_zipfile_serialization": False}),
        (lambda name, x: (f"_forward_module.{name}", torch.nn.Parameter(x.squeeze())), {}),
    ],
    ids=["official", "old-format", "wrapped-and-squeezed"],
)
def test_a_pth_in_bf16_loads(tmp_path, change, options):
    tensors = {name: x.bfloat16() for name, x in load_file(WEIGHTS_FILE).items()}
    torch.save(dict(change(*item) for item in tensors.items()), tmp_path / "model.pth", **options)
    if options and torch.__version__ >= "2.14":
        try:
            torch.load(tmp_path / "model.pth", weights_only=True)
        except pickle.UnpicklingError:  # Later releases do not read the old format safely.
            with pytest.raises(InputError, match=r"not in torch's zip format.*under torch 2\.13"):
                RWKV7.from_file(tmp_path / "model.pth")
            return
    loaded = RWKV7.from_file(tmp_path / "model.pth").state_dict()
    assert tensors.keys() - loaded.keys() == {f"blocks.0.att.v{index}" for index in range(3)}
    assert all(torch.equal(x, tensors[name].float()) for name, x in loaded.items())


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("save", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content))])
def test_a_pth_runs_no_code(tmp_path, save):
    save({"emb.weight": Payload(tmp_path / "ran")}, tmp_path / "model.pth")
    with pytest.raises(InputError, match="objects other than tensors"):
        RWKV7.from_file(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def test_a_cut_pth_exits_2(tmp_path):
    export(WEIGHTS_FILE, tmp_path / "model.pth", format="rwkv")
    os.truncate(tmp_path / "model.pth", 100_000)
    done = cli("generate", tmp_path / "model.pth", "--prompt=a")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "model.pth is damaged or cut short" in done.stderr


@pytest.mark.skipif(not find_spec("rwkv"), reason="needs the rwkv extra")
def test_the_rwkv_package_runs_a_trained_export(runs):
    runs.train("run", "backend=torch", "model={type: rwkv7, layers: 2, width: 64}")
    out, tokens = runs.folder / "out" / "model.pth", list(b"the loom weaves a long")
    assert cli("export", runs.folder / "run", out, "--format=rwkv").returncode == 0
    done = run_python("-c", THROUGH_THE_PACKAGE, out, tokens, env=os.environ | {"RWKV_V7_ON": "1"})
    assert done.returncode == 0, done.stderr
    ours = RWKV7.from_file(runs.folder / "run")(torch.tensor([tokens]))[0].detach()
    assert_allclose(json.loads(done.stdout.splitlines()[-1]), ours, rtol=0, atol=1e-4)


def test_an_export_in_bf16_is_rounded_and_whole(tmp_path):
    export(WEIGHTS_FILE, tmp_path / "half.pth", format="rwkv", dtype="bf16")
    official, written = load_file(WEIGHTS_FILE), torch.load(tmp_path / "half.pth", weights_only=True)
    assert {name: x.shape for name, x in written.items()} == {name: x.shape for name, x in official.items()}
    for name, array in load_weights(tmp_path / "half.pth").items():
        assert written[name].dtype == torch.bfloat16
        assert np.array_equal(array, official[name].bfloat16().float())


def test_segment_ids_may_be_none():
    logits = RWKV7.from_file(WEIGHTS_FILE)({"input_ids": IDS, "segment_ids": None})
    assert_allclose(logits.detach(), EXPECTED["logits"], rtol=0, atol=1e-4)


def test_a_document_may_end_where_a_call_does():
    model = RWKV7.from_file(WEIGHTS_FILE)
    cache = model.new_cache()
    for row, tokens in enumerate(IDS[:, None]):
        logits = model({"input_ids": tokens, "segment_ids": torch.full_like(tokens, row)}, cache)
        assert_allclose(logits[0].detach(), EXPECTED["logits"][row], rtol=0, atol=1e-4)
