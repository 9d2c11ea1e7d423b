import os

import pytest

torch = pytest.importorskip("torch")

from numpy.testing import assert_allclose
from torch.utils._python_dispatch import TorchDispatchMode

from support import EVERY_LAYER, MODELS, language_engine, random_batch
from toys import Toy, batch, draw
from unified_trainer import InputError
from unified_trainer.engine.protocol import Step
from unified_trainer.models import RWKV7Config
from unified_trainer.utils.platform import cxx_compiler
from unified_trainer_torch import cpu_matmul, device
from unified_trainer_torch.tensors import as_input

needs_compiler = pytest.mark.skipif(not cxx_compiler(), reason="needs a C++ compiler")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def test_a_step_is_fused_and_reads_nothing_back():
    toy = Toy("torch", name="adamw", max_grad_norm=1, training={"ema_decay": 0.9, "loss_scale": "dynamic"})
    with Operations() as operations:
        toy.engine.step(Step(1, draw(batch(1), batch(2)), 0.1, [0, 1]))
    assert "_fused_adamw_" in operations.names
    assert "_local_scalar_dense" not in operations.names
    with Operations() as operations:
        toy.engine.read_counters()
    assert "_local_scalar_dense" in operations.names


def test_training_leaves_the_process_settings_alone_and_ignores_them(runs):
    runs.train("default", "backend=torch", "model.dropout=0.1", "model.width=64", stop_at=2)
    state = torch.get_rng_state()
    torch.set_float32_matmul_precision("medium")
    try:
        runs.train("medium", "backend=torch", "model.dropout=0.1", "model.width=64", stop_at=2)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(state, torch.get_rng_state())
    runs.assert_identical("medium", "default", 2)


@pytest.fixture
def always_fast(monkeypatch):
    """So that the fast path is tested on every CPU, and with small models."""
    monkeypatch.setattr(cpu_matmul, "_why_not", lambda: None)
    monkeypatch.setattr(cpu_matmul, "_has_avx512", lambda: True)
    monkeypatch.setattr(cpu_matmul, "_MIN_MULTIPLICATIONS", 0)


@pytest.mark.parametrize("name", ["llama-grouped-tied", "gpt2", "rwkv7"])
@pytest.mark.parametrize("built_in", [False, pytest.param(True, marks=needs_compiler)])
def test_the_fast_product_changes_only_rounding(name, built_in, request, monkeypatch):
    engine = language_engine(
        "torch", RWKV7Config(layers=2, width=32, head_size=32) if name == "rwkv7" else MODELS[name]
    )
    engine._is_built_in = built_in
    monkeypatch.setenv("UNIFIED_TRAINER_FAST_MATMUL", "0")
    assert "is off" in cpu_matmul.describe_cpu_matmul()
    plain = engine.gradients(random_batch())
    monkeypatch.delenv("UNIFIED_TRAINER_FAST_MATMUL")
    request.getfixturevalue("always_fast")
    with Operations() as operations:
        fast = engine.gradients(random_batch())
    assert ("convolution_backward" in operations.names) != built_in
    assert name == "rwkv7" or not {"mm", "addmm"} & operations.names
    assert any(type(module) is torch.nn.Linear for module in engine.model.modules())
    for key, gradient in plain.items():
        assert_allclose(fast[key], gradient, atol=1e-5)


@needs_compiler
@pytest.mark.parametrize(("built_in", "large"), [(True, set()), (False, {"mm"})])
def test_without_avx512_only_a_built_in_model_leaves_torchs_product(
    always_fast, monkeypatch, built_in, large
):
    monkeypatch.setattr(cpu_matmul, "_has_avx512", lambda: False)
    for rows, expected in ((32, large), (2, {"mm"})):
        with cpu_matmul.fast_cpu_matmul(built_in=built_in), Operations() as operations:
            y = torch.nn.functional.linear(torch.ones(rows, 8), torch.ones(4, 8))
        assert operations.names & {"mm", "convolution"} == expected and (y == 8).all()


def test_compiling_without_a_compiler_is_refused_by_name(runs, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"`training.jit_compile` is true.*C\+\+ compiler"):
        runs.train("run", "backend=torch", "training.jit_compile=true")
    assert runs.train("run", "backend=torch", stop_at=1).step == 1


@pytest.mark.slow
@needs_compiler
def test_a_compiled_run_agrees_and_resumes_exactly(runs, always_fast):
    counters = torch._dynamo.utils.counters
    runs.train("eager", "backend=torch", stop_at=6)
    graphs = counters["stats"]["unique_graphs"]
    runs.train("compiled", "backend=torch", "training.jit_compile=true", stop_at=6)
    assert counters["stats"]["unique_graphs"] > graphs
    assert_allclose(runs.column("compiled"), runs.column("eager"), atol=1e-5)
    settings = ("backend=torch", "training.jit_compile=true", "model.dropout=0.2")
    for name, stop_at in (("whole", 6), ("resumed", 3), ("resumed", 6)):
        runs.train(name, *settings, stop_at=stop_at)
    runs.assert_identical("resumed", "whole", 6)


@pytest.mark.parametrize("name", [name for name in EVERY_LAYER if MODELS[name].export_format == "hf"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_block_compiles_into_one_graph_that_its_likes_share(name, packed, always_fast):
    engine, batch, graphs = language_engine("torch", MODELS[name]), random_batch(), []
    if packed:
        batch["segment_ids"] = (batch["input_ids"] < 64).cumsum(1, dtype="int32")
    torch.compiler.reset()

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    for block in engine.model.block_list():
        block.compile(fullgraph=True, dynamic=False, backend=record)
    with engine._in_precision():
        engine.model(engine._on_device(batch))
    assert len(graphs) == len(set(engine.model.spec.blocks))


def test_half_precision_warns_on_a_cpu_without_it(monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    device.check_precision("bf16", torch.device("cpu"))
    assert "no bf16 arithmetic" in caplog.text


@pytest.mark.parametrize("switches", ["default", "older", "newer"])
def test_true_fp32_covers_cudnn_and_leaves_both_kinds_of_switch_readable(switches):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn

    def precisions():
        return [one.fp32_precision for one in (matmul, cudnn.conv, cudnn.rnn)]

    with device.restoring_fp32_settings():
        if switches == "older":
            torch.set_float32_matmul_precision("high")
        if switches == "newer":
            matmul.fp32_precision = "tf32"
        before = precisions()
        with device.true_fp32():
            assert precisions() == ["ieee"] * 3
            assert not (matmul.allow_tf32 or cudnn.allow_tf32)
        assert precisions() == before and cudnn.allow_tf32
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_gpu_that_only_emulates_bf16_warns(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    device.check_precision("bf16", torch.device("cuda"))
    assert "only emulates bf16" in caplog.text


@pytest.mark.skipif(os.name == "nt", reason="Triton brings its compiler there")
@pytest.mark.parametrize(
    ("major", "compiler", "missing"), [(8, "cc", None), (6, "cc", "capability 7"), (8, "", "a C compiler")]
)
def test_a_gpu_compiles_only_where_triton_can(monkeypatch, tmp_path, major, compiler, missing):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    monkeypatch.setattr(device, "find_spec", lambda name: name)
    monkeypatch.setattr(device, "_trial_failure", lambda _: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    assert device.should_compile("auto", torch.device("cuda")) == (missing is None)
    if missing:
        with pytest.raises(InputError, match=missing):
            device.should_compile(True, torch.device("cuda"))


def test_only_torchs_own_cache_folder_is_replaced(monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    monkeypatch.setenv("UNIFIED_TRAINER_CACHE", str(tmp_path))
    own = tmp_path / "torchinductor_mine"
    for chosen, expected in ((default_cache_dir(), tmp_path / "compiled" / "torch"), (own, own)):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(chosen))
        device.keep_compiled_programs()
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(expected)


@pytest.mark.parametrize(("kind", "dtype"), [("cuda", torch.float64), ("mps", torch.float32)])
def test_a_batch_in_float64_is_narrowed_for_metal_alone(monkeypatch, kind, dtype):
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *_, **__: self)
    assert as_input(torch.ones(2, dtype=torch.float64), torch.device(kind)).dtype == dtype
