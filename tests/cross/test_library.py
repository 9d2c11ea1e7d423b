"""`model.type: transformers`, against tiny random models that the library computes itself."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from peft import PeftModel
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoConfig, AutoModelForCausalLM, dynamic_module_utils

import objective_runs
from decoding import all_logits
from support import Runs, random_batch
from unified_trainer import load_config, train
from unified_trainer.jobs.evaluate.evaluate import evaluate
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.generate import generate
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.jobs.train.dry_run import dry_run
from unified_trainer.model_io.loading import LoadOptions, open_model
from unified_trainer.utils.errors import InputError

SIZES = {"vocab_size": 256, "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 1, "head_dim": 12}
KINDS = {
    "gemma2": GROUPED | {"final_logit_softcapping": 1.0, "sliding_window": 4},  # Scales, ties and caps
    "phi": {"resid_pdrop": 0.1},  # A head with a bias, and dropout
    "falcon": {},  # Its own class of linear layer
    "mixtral": GROUPED | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "mamba": {"state_size": 4},  # No attention, and matrices that are read directly
}
PLAIN = {"granite": GROUPED}
CONFIG = """\
backend: torch
model: {type: transformers}
data: {seq_len: 16}
optimizer: {learning_rate: 1e-2, warmup_steps: 1}
training: {max_steps: 3, batch_size: 2, log_interval: 1}
"""
LORA = "model.lora={rank: 2}"
IDS = random_batch()["input_ids"]
ROUNDING = 2e-5
"""In fp32, with sums in another order."""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The folder of a kind of model, in bf16."""

    @cache
    def save(kind):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind, **SIZES | (KINDS | PLAIN).get(kind, {}))
        )
        for weight in model.parameters():
            weight.data += 0.2 * torch.randn_like(weight)
        model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return folder

    return save


class LibraryRuns(Runs):
    def config(self, name, pretrained, *overrides):
        (file := self.folder / "config.yaml").write_text(CONFIG)
        where = f"output_dir={self.folder / name}", f"data.train={self.text}"
        return load_config(file, *where, f"model.pretrained={pretrained}", *overrides)


@pytest.fixture
def runs(tmp_path, text):
    return LibraryRuns(tmp_path, text, "torch")


def theirs(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def ours(folder):
    return load_engine(open_model(folder, LoadOptions(in_transformers=True)), "torch", ema=False)


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=torch.tensor(ids).long(), use_cache=False).logits.numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_packed_documents_have_the_loss_and_gradients_that_they_have_alone(base, kind):
    batch, model, engine = random_batch(rows=2), theirs(base(kind)), ours(base(kind))
    batch["segment_ids"] = np.array([[1] * 3 + [2] * 9 + [0] * 4, [1] * 8 + [2] * 8], np.int32)
    loss = 0
    for row, number in ((0, 1), (0, 2), (1, 1), (1, 2)):
        own = batch["segment_ids"][row] == number
        ids, labels = (torch.tensor(batch[name][row, own]).long() for name in ("input_ids", "labels"))
        loss += torch.nn.functional.cross_entropy(model(ids[None]).logits[0], labels, reduction="sum") / 24
    loss.backward()
    assert float(engine.evaluate(batch).mean) == pytest.approx(loss.item(), abs=ROUNDING)
    gradients = engine.gradients(batch)
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(gradients[name], weight.grad, atol=ROUNDING, err_msg=name)


@pytest.mark.parametrize("kernel", ["efficient", "unfused"])
@pytest.mark.parametrize("kind", ["mixtral", "granite"])
def test_attention_without_flash_has_the_same_gradients(base, monkeypatch, kind, kernel):
    batch, sdpa, calls = random_batch(rows=2), torch.nn.functional.scaled_dot_product_attention, []
    expected = ours(base(kind)).gradients(batch)
    monkeypatch.setattr("unified_trainer_torch.transformers_model.engine.best_kernel", lambda *_: kernel)
    engine = ours(base(kind))
    engine.evaluate(batch)

    def noting(q, k, *rest, **options):
        calls.append(k.shape[1])
        return sdpa(q, k, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    for name, gradient in engine.gradients(batch).items():
        np.testing.assert_allclose(gradient, expected[name], atol=ROUNDING, err_msg=name)
    assert calls == [2] if kernel == "efficient" else len(calls) == 2  # Repeated heads, or a second pass


def test_rows_without_a_document_count_for_no_memory(base, runs):
    (file := runs.folder / "few.jsonl").write_text((json.dumps({"text": "A short one."}) + "\n") * 15)
    sizes = f"data.train={file}", "data={seq_len: 2048, isolate_documents: true}", "training.batch_size=1024"
    text = dry_run(runs.config("run", base("granite"), *sizes))
    assert "with 1,024 x 1 tokens at a time" in text


def test_blocks_are_compiled_with_checkpointing_too(base, runs):
    runs.train("eager", base("granite"), "training.max_steps=2")
    compiled = "training.max_steps=2", "training.jit_compile=true", "training.activation_checkpointing=true"
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=counter):
        runs.train("compiled", base("granite"), *compiled)
    assert any("scaled_dot_product_attention" in graph.code for graph in counter.graphs)
    assert runs.column("compiled") == pytest.approx(runs.column("eager"), abs=ROUNDING)


@pytest.mark.parametrize("kind", KINDS)
def test_the_cache_gives_the_logits_of_the_whole_row(base, kind):
    engine, expected = ours(base(kind)), logits(theirs(base(kind)), IDS)
    np.testing.assert_allclose(engine.logits(IDS), expected, atol=ROUNDING)
    decoder = engine.decoder(1)
    decoder.reserve(IDS.shape[1])
    decoder.load(0, None)
    decoder.prefill(0, 0, IDS[0, :5])
    for start, end in ((5, 6), (6, 10), (10, 11)):
        part = decoder.step(np.array([start], np.int32), IDS[:1, start:end].copy(), all_logits)
        np.testing.assert_allclose(part, expected[:1, start:end], atol=ROUNDING)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_of_unlike_lengths_decode_together_where_the_caches_are_plain(base, kind):
    engine, expected = ours(base(kind)), logits(theirs(base(kind)), IDS)
    decoder, starts, order, sizes = engine.decoder(3), np.array([7, 1, 3], np.int32), [0, 1, 2], []
    for row, start in enumerate(starts):
        decoder.load(row, None)
        decoder.prefill(row, 0, IDS[row, :start])

    def check_step(count):
        rows, wanted = np.array(order)[:, None], starts[order, None] + np.arange(count)
        found = decoder.step(starts[order], IDS[rows, wanted], all_logits)
        np.testing.assert_allclose(found, expected[rows, wanted], atol=ROUNDING)
        starts[order] += count

    check_step(1)
    check_step(2)
    order[0] = order.pop()
    decoder.load(0, decoder.save(2, starts[2]))
    check_step(1)
    engine.model.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
    check_step(1)
    assert sizes == ([1, 1] if kind == "mamba" else [2])


def test_training_adds_the_experts_balance_without_the_padding(base, runs):
    texts = ["the loom weaves", "thread"]
    (data := runs.folder / "two.jsonl").write_text("\n".join(json.dumps({"text": one}) for one in texts))
    runs.train("run", base("mixtral"), f"data.train={data}", "data.packing=false", stop_at=1)
    rows = torch.tensor([list(one.encode().ljust(15, b"\0")) for one in texts])
    mask, labels = rows[:, 1:] > 0, rows[:, 1:].where(rows[:, 1:] > 0, -100)
    output = theirs(base("mixtral"))(rows[:, :-1], attention_mask=mask, labels=labels, shift_labels=labels)
    assert output.aux_loss > 1
    assert runs.column("run") == pytest.approx([output.loss.item()], abs=ROUNDING)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_on_a_narrow_base_is_the_same_in_peft_and_merged(base, runs, kind):
    run = runs.train("run", base(kind), LORA).checkpoint
    factors = [value for (group, _), value in runs.tensors("run", 3).items() if group == "model"]
    assert factors and all(one.any() and 2 in one.shape for one in factors)
    engine = ours(run)
    assert torch.bfloat16 in {tensor.dtype for tensor in engine.model.state_dict().values()}
    export(run, merged := runs.folder / "hf", format="hf", dtype="fp32")
    export(run, adapter := runs.folder / "peft", format="peft", dtype="fp32")
    own = engine.logits(IDS)
    assert np.abs(own - logits(theirs(base(kind)))).max() > 0.01
    for model in (theirs(merged), PeftModel.from_pretrained(theirs(base(kind)), adapter)):
        np.testing.assert_allclose(logits(model), own, atol=ROUNDING)
    np.testing.assert_array_equal(ours(adapter).logits(IDS), own)


def test_lora_layers_are_the_language_models_though_an_encoder_follows(runs):
    text = SIZES | GROUPED | {"num_hidden_layers": 2, "global_head_dim": 12, "hidden_size_per_layer_input": 0}
    audio = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}
    config = AutoConfig.for_model("gemma4", text_config=text, audio_config=audio)
    AutoModelForCausalLM.from_config(config).save_pretrained(start := runs.folder / "base")
    runs.train("run", start, "model.lora={layers: 1}", stop_at=1)
    blocks = {".".join(name.split(".")[:4]) for _, name in runs.tensors("run", 1)}
    assert blocks == {"model.language_model.layers.1"}


def test_tensors_that_are_stored_wider_than_the_matrices_are_not_rounded(base, runs):
    model = theirs(base("phi"))
    for weight in model.parameters():
        weight.data = weight.data.bfloat16() if weight.ndim == 2 else weight.data * 1.003
    model.save_pretrained(mixed := runs.folder / "mixed")
    runs.train("full", mixed, stop_at=1)
    runs.train("lora", mixed, LORA, stop_at=1)
    assert runs.column("lora") == pytest.approx(runs.column("full"), abs=2e-6)


@pytest.mark.parametrize(("kind", "more"), [("phi", LORA), ("mixtral", "optimizer.name=muon")])
def test_a_run_is_the_same_in_parts_on_lightning_and_with_checkpointing(base, runs, kind, more):
    runs.train("whole", base(kind), more)
    runs.train("parts", base(kind), more, stop_at=1)
    runs.train("parts", base(kind), more, "backend=lightning", stop_at=2)
    runs.train("parts", base(kind), more, "training.activation_checkpointing=true")
    assert runs.column("parts", "backend") == ["torch", "lightning", "torch"]
    assert runs.column("parts") == runs.column("whole")
    np.testing.assert_equal(runs.tensors("parts", 3), runs.tensors("whole", 3))


@pytest.mark.parametrize("kind", ["granite", "biogpt"])  # The second has no `_no_split_modules`.
def test_checkpointing_computes_each_block_twice_under_dpo_too(base, runs, monkeypatch, kind):
    sdpa, passes = torch.nn.functional.scaled_dot_product_attention, []

    def noting(*arguments, **options):
        passes.append(torch.is_grad_enabled())
        return sdpa(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    dpo = objective_runs.overrides(runs, "dpo", "training.max_steps=1", "training.batch_size=1")
    runs.train("plain", base(kind), *dpo)
    once = sum(passes)
    passes.clear()
    runs.train("checkpointed", base(kind), *dpo, "training.activation_checkpointing=true")
    assert once and sum(passes) == 2 * once
    np.testing.assert_equal(runs.tensors("checkpointed", 1), runs.tensors("plain", 1))


@pytest.mark.parametrize("kind", ["gemma2", "mixtral"])
def test_a_full_fine_tune_needs_its_base_no_more(base, runs, kind):
    start = shutil.copytree(base(kind), runs.folder / "base")
    runs.train("run", start, "training.precision=bf16", stop_at=2)
    shutil.rmtree(start)
    run = runs.train("run", start).checkpoint
    export(run, runs.folder / "hf", format="hf", dtype="fp32")
    model = theirs(runs.folder / "hf")
    assert np.abs(logits(model) - logits(theirs(base(kind)))).max() > 0.01
    (data := runs.folder / "short.txt").write_text("the red thread")
    ids = torch.tensor([list(data.read_bytes())])
    loss = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
    assert evaluate(run, data)["loss"] == pytest.approx(loss.item(), abs=ROUNDING)
    greedy = bytes(model.generate(ids, max_new_tokens=8, do_sample=False)[0, 14:].tolist())
    sample = generate(run, "the red thread", max_tokens=8, temperature=0)
    assert "".join(sample) == greedy.decode(errors="replace")


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("phi", ["backend=jax"], "`backend` is jax, .* Choose torch or lightning"),
        ("phi", ["backend=mlx"], "`backend` is mlx, .* Choose torch or lightning"),
        ("phi", ["model.type=llama"], "`model_type`: 'phi', .* With `model.type: transformers`"),
        ("phi", ["model.lora={targets: [nothing]}"], "`nothing`, .* Choose from: .*q_proj"),
        ("mamba", ["model.lora={targets: [dt_proj]}"], "`dt_proj`, .* would do nothing"),
        ("phi", ["model.context_length=4096"], "is 4096, but .* has 2048 positions"),
        ("bert", [], "looks at later tokens"),
    ],
)
def test_what_cannot_work_is_refused(base, runs, kind, overrides, message):
    with pytest.raises(InputError, match=message):
        runs.train("run", base(kind), *overrides)


OWN_CODE = """\
from pathlib import Path
from transformers import PhiConfig, PhiForCausalLM

Path({marker!r}).touch()

class OwnConfig(PhiConfig):
    model_type = "own"

class OwnModel(PhiForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def with_code(base, tmp_path, monkeypatch):
    """A model with a module of its own, which makes the file `ran` when it is imported."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda _: "y")  # The library asks if it is not told.
    folder = shutil.copytree(base("phi"), tmp_path / "own")
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    return changed(folder, auto_map=classes)


def changed(folder, **settings):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | settings)
    )
    return folder


def commands(runs, model, options):
    yield lambda: evaluate(model, runs.text, trust_code=options.trust_code, seq_len=16, batch_size=64)["loss"]
    yield lambda: "".join(
        generate(model, "the", max_tokens=3, temperature=0, trust_code=bool(options and options.trust_code))
    )
    yield lambda: export(model, runs.folder / f"{model.name}.hf", format="hf", options=options)


@pytest.mark.parametrize("more", [[], [LORA]], ids=["full", "lora"])
def test_a_models_own_code_runs_only_when_asked_each_time(with_code, runs, more):
    folder, marker, run = changed(with_code, model_type="own"), runs.folder / "ran", runs.folder / "run"

    def assert_refused(model):
        for command in (lambda: runs.train("run", folder, *more), *commands(runs, model, LoadOptions())):
            with pytest.raises(InputError, match=r"`model.trust_code: true`, or pass `--trust-code`"):
                command()
        assert not marker.exists()

    assert_refused(folder)
    runs.train("run", folder, *more, "model.trust_code=true", stop_at=2)
    marker.unlink()
    assert_refused(run)
    with pytest.raises(InputError, match=r"names code, `model.trust_code`, .* pass `--trust-code`"):
        train(load_config(run))
    assert not marker.exists()
    assert all(command() for command in commands(runs, run, LoadOptions(trust_code=True)))
    exported = AutoModelForCausalLM.from_pretrained(runs.folder / "run.hf", trust_remote_code=True)
    assert type(exported).__name__ == "OwnModel"


def test_a_known_kind_is_built_without_the_code_beside_it(with_code, runs):
    runs.train("run", with_code, stop_at=1)
    assert all(command() for command in commands(runs, runs.folder / "run", LoadOptions()))
    assert not (runs.folder / "ran").exists()


def test_kernels_from_the_hub_are_remote_code(base, runs):
    folder = changed(shutil.copytree(base("phi"), runs.folder / "base"), attn_implementation="some/kernel")
    with pytest.raises(InputError, match=r"names kernels on the Hub.*`--trust-code`"):
        runs.train("run", folder)
