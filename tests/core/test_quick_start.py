"""`init`, the schema, completion, and the arithmetic of utilisation."""

import json
import os

import jsonschema
import pytest

from support import ROOT, cli
from unified_trainer import InputError, load_config
from unified_trainer.config.files import read_config
from unified_trainer.config.reference import json_schema
from unified_trainer.jobs.quick_start import SCHEMA, write_template
from unified_trainer.loggers.mfu import known_peak, training_flops
from unified_trainer.models.families import LlamaConfig

EXAMPLES = [path for path in (ROOT / "examples").glob("*.yaml") if path.stem != "penguins"]


@pytest.mark.parametrize("kind", ["pretrain", "finetune", "rwkv"])
def test_a_template_fits_the_schema_beside_it_and_overwrites_nothing(tmp_path, kind):
    write_template(kind, path := tmp_path / "new" / "run.yaml")
    assert path.read_text().startswith(f"# yaml-language-server: $schema={SCHEMA}\n")
    jsonschema.validate(read_config(path), json.loads(path.with_name(SCHEMA).read_text()))
    write_template(kind, path)  # Several pages of the manual begin with the same `init`.
    path.write_text("mine")
    with pytest.raises(InputError, match="exists already"):
        write_template(kind, path)
    assert path.read_text() == "mine"


def test_the_schema_takes_what_loads_and_finds_slips():
    validator = jsonschema.Draft202012Validator(json.loads(json_schema()))
    resolved = load_config(ROOT / "examples" / "llama.yaml").model_dump(mode="json")
    spelled = {
        "training": {"max_time": "1h"},
        "loggers": "csv",
        "evaluation": None,
        "model": {"lora": {"targets": "q_proj"}},
    }
    for values in (*map(read_config, EXAMPLES), resolved, spelled):
        validator.validate(values)
    for slip in ({"trainig": {}}, {"model": {"layer": 2}}, {"training": {"precision": "fp8"}}, {"seed": -1}):
        assert not validator.is_valid(slip)


def test_the_shell_completes_commands_and_kinds():
    for words, expected in ((["rep"], "report"), (["init", "fi"], "finetune")):
        asked = {"COMP_WORDS": " ".join(["unified-trainer", *words]), "COMP_CWORD": str(len(words))}
        done = cli(env=os.environ | asked | {"_UNIFIED_TRAINER_COMPLETE": "complete_bash"})
        assert done.stdout.split() == [expected]


@pytest.mark.parametrize(
    ("device", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "fp32", 51),
        ("NVIDIA L40", "bf16", None),
        ("TPU v5 lite", "bf16", 197),
        ("TPU v4 lite", "bf16", 137),
        ("TPU v6e", "bf16", 918),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
        ("cpu", "fp32", None),
    ],
)
def test_a_device_is_known_by_its_whole_name(device, precision, peak):
    assert known_peak(device, precision) == peak


def test_frozen_matrices_cost_less_and_blocks_below_the_adapters_only_a_forward_pass():
    sizes = {"layers": 2, "width": 8, "heads": 2, "ffn_width": 16}
    block, attention, head = 4 * 8 * 8 + 3 * 8 * 16, 4 * 8 * 10, 256 * 8
    assert training_flops(LlamaConfig(**sizes), 10) == (2 * (6 * block + 3 * attention), 6 * head)
    adapted = LlamaConfig(**sizes, pretrained="base", lora={"rank": 1, "layers": 1, "targets": ["q_proj"]})
    assert training_flops(adapted, 10) == (6 * block + 4 * attention + 6 * 16, 4 * head)
    for more, in_head in (
        ({"train_tokens": [5]}, 4 * head + 6 * 8),
        ({"also_train": ["embed_tokens", "lm_head"]}, 6 * head),
    ):
        deeper = LlamaConfig(**sizes, pretrained="base", lora=adapted.lora.model_dump() | more)
        assert training_flops(deeper, 10) == (8 * block + 6 * attention + 6 * 16, in_head)
