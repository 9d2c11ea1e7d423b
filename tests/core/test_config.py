import codecs
import json
from pathlib import Path

import pytest

from support import FIXTURES, ROOT
from unified_trainer import InputError, RunConfig, load_config
from unified_trainer.config.changes import check_branch, check_resume
from unified_trainer.config.fields import leaves
from unified_trainer.config.files import config_as_yaml
from unified_trainer.config.reference import config_reference

YAML = """\
output_dir: runs/é
model: {layers: 4, width: 256, heads: 4}
data:
  train: train.txt
optimizer:
  learning_rate: 1e-4
"""
TOML = """\
output_dir = "runs/é"
model = {layers = 4, width = 256, heads = 4}
data.train = "train.txt"
optimizer.learning_rate = 1e-4
"""
VALUES = {
    "output_dir": "runs/é",
    "model": {"layers": 4, "width": 256, "heads": 4},
    "data": {"train": "train.txt"},
    "optimizer": {"learning_rate": 0.0001},
}


@pytest.fixture
def load(tmp_path):
    def load(*overrides, content=YAML, name="run.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / name, *overrides)

    return load


@pytest.mark.parametrize(
    ("name", "content"), [("a.yaml", YAML), ("a.toml", TOML), ("A.JSON", json.dumps(VALUES))]
)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_every_format_gives_the_same_config_however_it_is_saved(load, name, content, save):
    assert load(name=name, content=save(content)) == RunConfig(**VALUES)


def test_defaults_and_derived_values(load):
    config = load("data.seq_len=64", "model.kv_heads=null", "training=null")
    assert (config.backend, config.seed, config.training.batch_size) == ("auto", 42, 16)
    assert (config.model.kv_heads, config.model.ffn_width, config.model.context_length) == (4, 704, 64)
    gpt2 = load("model.type=gpt2").model
    assert (gpt2.ffn_width, gpt2.tie_embeddings, config.model.tie_embeddings) == (1024, True, False)


def test_overrides_are_typed_by_their_field(load):
    config = load(
        "optimizer.learning_rate=3e-4",
        "training.max_steps=1e3",
        "optimizer.max_grad_norm=null",
        "optimizer={weight_decay: 0.5}",
        "data.train=007",
        "output_dir=a: b #c=d",
        "loggers=csv,tensorboard",
    )
    optimizer = config.optimizer
    assert (optimizer.learning_rate, optimizer.max_grad_norm, optimizer.weight_decay) == (0.0003, None, 0.5)
    assert (config.training.max_steps, config.loggers) == (1000, ("csv", "tensorboard"))
    assert (config.data.train, config.output_dir) == (Path("007"), Path("a: b #c=d"))
    assert load("data.train=~/a.txt").data.train == Path.home() / "a.txt"


def test_an_override_replaces_the_field_that_it_excludes(load):
    training = load("training.epochs=2", content=YAML + "training: {max_steps: 5}").training
    assert (training.epochs, training.max_steps) == (2, None)
    with pytest.raises(InputError, match=r"`training.max_steps` and `epochs` are both set"):
        load(content=YAML + "training: {max_steps: 5, epochs: 1}")


def test_defaults_may_be_written_out(load):
    defaults = ("parallel.devices=1", "model.lora=null", "data.fim_rate=0.0", "checkpoint.format=safetensors")
    assert load(*defaults) == load()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "optimizer.learning_rate=fast",
            "`optimizer.learning_rate` is 'fast', but it should be a valid number",
        ),
        ("optimizer.lerning_rate=1", "Did you mean `optimizer.learning_rate`?"),
        ("optimizer.lr=1", "Did you mean `optimizer.learning_rate`?"),
        ("max_steps=1", "Did you mean `training.max_steps`?"),
        ("data.batch_size=1", "Did you mean `training.batch_size`?"),
        ("trainig.max_steps=1", "`trainig` is not a setting. Did you mean `training`?"),
        ("model.widht=1", "`model.widht` is not a setting. Did you mean `model.width`?"),
        ("wandb.zzz=1", "Choose from: project, entity, mode."),
        ("model.type=lama", "Did you mean `llama`?"),
        ("model={type: gpt2, kv_heads: 2}", "`model.kv_heads` is not a setting of `model.type: gpt2`"),
        ("model.heads=3", "`model.heads` is 3, which does not divide `model.width`, 256."),
        ("model.heads=0", "`model.heads` is 0, but it should be greater than or equal to 1."),
        ("model.width=wide", "`model.width` is 'wide'"),
        ("model.kv_heads=3", "`model.kv_heads` is 3"),
        ("model.width=12", "`model.width` gives heads of size 3"),
        ("model.dropout=1", "`model.dropout` is 1, but it should be less than 1."),
        ("training.max_steps=2.5", "`training.max_steps` is 2.5"),
        ("training.log_interval=true", "`training.log_interval` is True, but it should be a number"),
        ("training.precision=fp8", "'fp32', 'bf16' or 'fp16'"),
        ("training.loss_scale=big", "be a valid number, or be 'dynamic'"),
        ("training=5", "`training` is 5, but it is a section"),
        ("optimizer.max_grad_norm=.nan", "`optimizer.max_grad_norm` is nan"),
        ("optimizer.learning_rate=-1", "`optimizer.learning_rate` is -1"),
        ("optimizer.min_learning_rate=1", "above the peak rate"),
        ("optimizer.momentum=0.9", "`optimizer.momentum` has no effect without `optimizer.name: sgd`"),
        ("optimizer={name: sgd, beta2: 0.9}", "`optimizer.beta2` has no effect"),
        ("optimizer.decay_steps=5", "`optimizer.decay_steps` has no effect"),
        ("training.initial_loss_scale=8", "`training.initial_loss_scale` has no effect"),
        ("training.loss_scale=1e39", "`training.loss_scale` is 1e+39, but it should be less than"),
        ("training.max_steps=9223372036854775807", "`training.max_steps` is 9223372036854775807"),
        ("data.skip_steps=1e30", "`data.skip_steps` is 1e+30, which is too large"),
        ("training={precision: fp16, skip_non_finite: false}", "`training.skip_non_finite` is false"),
        ("wandb.project=loom", "`wandb.project` has no effect without `wandb` in `loggers`"),
        ("evaluation.patience=2", "`evaluation.patience` needs validation data"),
        (
            "evaluation.metric_for_best_model=accuracy",
            "`evaluation.metric_for_best_model` is 'eval_accuracy'",
        ),
        ("parallel.strategy=zero", "`parallel.strategy` is 'zero', but it should be 'data' or 'fsdp'"),
        ("training.max_time=1:30", "a time such as 90s"),
        ("model.pretrained=gpt2", "`model.pretrained` cannot be opened: gpt2 does not exist"),
        ("checkpoint.format=pickle", "`checkpoint.format` is 'pickle'"),
        ("loggers=[mlflow]", "`loggers` is 'mlflow'"),
        ("data.encoding=klingon", "`data.encoding` is 'klingon'"),
        ("data.train=", "`data.train` is '', but it should be one path"),
        ("version=2", "Upgrade unified-trainer"),
        ("seed", "Write key=value"),
        ("seed=", "has no value"),
        ("loggers=[csv", "not valid YAML"),
    ],
)
def test_a_bad_value_gives_one_line_that_names_it(load, override, message):
    with pytest.raises(InputError) as error:
        load(override)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "", "holds no settings"),
        ("a.yaml", "- 1", "holds no settings"),
        ("a.yaml", "seed: 1", "`data.train` is missing"),
        ("a.yaml", "model:\n\tlayers: 1", r"a.yaml, line 2: .*spaces"),
        ("a.yaml", YAML + "data: {}", r'line 7: found duplicate key "data"'),
        ("a.yaml", YAML + "training.epochs: 2", "put `epochs` inside the section `training`"),
        ("a.yaml", YAML + "model.lora: {rank: 2}", "put `lora` inside the section `model`"),
        ("a.yaml", YAML + "7: 2", "`7` is not a setting"),
        ("a.yaml", "seed: !!python/object/apply:os.getpid []", "line 1: could not determine a constructor"),
        ("a.yaml", b"seed: 1\n# caf\xe9\n", "line 2: not valid UTF-8"),
        pytest.param("a.yaml", "#" * (2**20 + 1), "larger than 1 MiB", id="large"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.json", '{"seed": 1, "seed": 2}', "`seed` appears twice"),
        ("a.json", '{\n"seed": 1,,}', "line 2"),
        ("a.toml", "\nseed =", "line 2|end of document"),
        ("a.ini", "", "ends in .yaml"),
    ],
)
def test_a_bad_file_is_named_with_its_line(load, name, content, message):
    with pytest.raises(InputError, match=message):
        load(name=name, content=content)


def test_the_resolved_config_reads_back(load):
    config = load("model.type=gpt2", "optimizer.eps=1e-18", "output_dir=1e3", "loggers=[csv]")
    assert load(content=config_as_yaml(config)) == config


def test_a_config_of_version_1_opens():
    config = load_config(FIXTURES / "v1" / "run" / "config.yaml")
    assert (config.model.kv_heads, config.optimizer.eps, config.optimizer.schedule_steps) == (1, 1e-8, 16)


@pytest.mark.parametrize(
    "override",
    [
        *(
            "seed=1",
            "model.dropout=0.1",
            "model.type=gpt2",
            "data.seq_len=64",
            "data.validation_fraction=0.1",
        ),
        *("optimizer.learning_rate=0.1", "optimizer.schedule=wsd", "training.batch_size=2"),
        *("training.ema_decay=0.9", "data.skip_steps=1", "checkpoint.branch_from=elsewhere"),
    ],
)
def test_a_fixed_field_is_refused_on_resume(load, override):
    with pytest.raises(InputError, match=rf"`{override.split('=')[0]}` was .*branch_from"):
        check_resume(load(), load(override))


@pytest.mark.parametrize("override", ["model.heads=8", "optimizer.name=sgd", "model.context_length=256"])
def test_a_branch_must_fit_its_parents_tensors(load, override):
    with pytest.raises(InputError, match=rf"`{override.split('=')[0]}` was"):
        check_branch(load("model.type=gpt2"), load("model.type=gpt2", override))


def test_rows_and_the_context_follow_each_other(load):
    assert load("model.context_length=8").data.seq_len == load("data.seq_len=8").model.context_length == 8
    with pytest.raises(InputError, match=r"`model\.context_length` is 8, below `data\.seq_len`"):
        load("model.context_length=8", "data.seq_len=9")


def test_the_reference_is_current_and_explains_every_field():
    assert (ROOT / "docs" / "config-reference.md").read_text() == config_reference()
    assert [leaf.name for leaf in leaves() if not leaf.info.description] == []


def test_aliases_cannot_make_a_config_huge(tmp_path):
    levels = [f"  a{at}: &a{at} [{', '.join([f'*a{at - 1}'] * 9)}]\n" for at in range(1, 12)]
    (tmp_path / "a.yaml").write_text("args:\n  a0: &a0 [1]\n" + "".join(levels))
    with pytest.raises(InputError, match="over a million values"):
        load_config(tmp_path / "a.yaml")


OWN = """\
output_dir: run
model:
  args: {sizes.inner: 1, depth: 2}
  custom:
    data: "own:data"
    jax: {model: "own:model", loss: "own:loss", names: {mixer.matrix: mixer.weight}}
"""


@pytest.mark.parametrize(
    ("override", "added"),
    [
        ("model.custom.jax.names={encoder.first: encoder.0}", {"encoder.first": "encoder.0"}),
        ("model={custom: {jax: {names: {a.b: {name: c.d}}}}}", {"a.b": {"name": "c.d"}}),
        ("model.custom.jax.names.encoder.first=1.10", {"encoder.first": "1.10"}),
        ("model.custom.jax.names.a.b={reshape: [3, 4]}", {"a.b": {"reshape": [3, 4]}}),
        (
            "model.custom.jax.names.mixer.matrix.transpose=true",
            {"mixer.matrix": {"name": "mixer.weight", "transpose": True}},
        ),
    ],
)
def test_an_override_keeps_the_dots_in_a_tensors_name(load, override, added):
    assert load(override, content=OWN).model.custom.jax.names == {"mixer.matrix": "mixer.weight"} | added


def test_an_override_keeps_the_dots_in_any_free_key(load):
    config = load(
        "model.args.sizes.inner=3",
        "model.args.head.width=4",
        "model.args={head: {drop.rate: 0.5}}",
        "data.args={train.csv: 1}",
        "data.dataflow={collate: {image.0: x}}",
        content=OWN,
    )
    assert config.model.args == {"sizes.inner": 3, "depth": 2, "head": {"width": 4, "drop.rate": 0.5}}
    assert (config.data.args, config.data.dataflow) == ({"train.csv": 1}, {"collate": {"image.0": "x"}})
    assert load("data.chat_template_kwargs={a.b: 1}").data.chat_template_kwargs == {"a.b": 1}
