"""Validating a config opens nothing. Resolving it reads the files that it names."""

import json

import pytest

from golden import WEIGHTS_FILE
from support import run_python
from unified_trainer import InputError, RunConfig, load_config, train
from unified_trainer.jobs.resolve.config import resolved

WATCHED = """
import os, sys
from unified_trainer import RunConfig

def refuse(event, arguments):
    assert event not in ("open", "os.listdir", "os.scandir", "socket.connect"), (event, arguments)

os.stat = None
sys.addaudithook(refuse)
data = {"train": "a.txt", "validation": "b", "tokenizer": "some/name", "chat_template": "chat.jinja"}
for model in ({"pretrained": "some/model", "lora": {}}, {"layers": 1, "width": 8, "heads": 2}):
    print(RunConfig(output_dir="run", model=model, data=data).data.chat_template)
"""


def test_validating_touches_no_file():
    done = run_python("-c", WATCHED)
    assert done.stdout == "chat.jinja\n" * 2, done.stderr


@pytest.mark.parametrize(
    "model",
    [
        {"pretrained": str(WEIGHTS_FILE), "dropout": 0.1},
        {"type": "rwkv7", "layers": 1, "width": 64, "heads": 2},
        {"type": "gpt2", "layers": 1, "width": 8, "heads": 2},
        {"layers": 1, "width": 8, "heads": 2, "context_length": 16},
    ],
)
def test_a_config_built_in_python_resolves_as_its_file_does(tmp_path, model):
    (template := tmp_path / "chat.jinja").write_text("{{ messages }}")
    values = {"output_dir": "run", "model": model, "data": {"train": "a.txt", "chat_template": str(template)}}
    (tmp_path / "run.json").write_text(json.dumps(values))
    built, loaded = resolved(RunConfig(**values)), load_config(tmp_path / "run.json")
    assert built.model_dump() == loaded.model_dump()
    assert built.data.chat_template == "{{ messages }}"
    assert "seq_len" not in built.data.model_fields_set


def test_train_names_a_model_that_cannot_be_opened(tmp_path, text):
    config = RunConfig(
        output_dir=tmp_path / "run", model={"pretrained": tmp_path / "gone"}, data={"train": text}
    )
    with pytest.raises(InputError, match=r"`model\.pretrained` cannot be opened: .*gone does not exist"):
        train(config)
    assert not (tmp_path / "run").exists()


def test_a_dump_of_an_unresolved_config_pins_nothing():
    config = RunConfig(output_dir="run", model={"pretrained": WEIGHTS_FILE}, data={"train": "a.txt"})
    again = resolved(RunConfig.model_validate(config.model_dump()))
    assert (again.optimizer.learning_rate, again.data.seq_len) == (2e-5, 1024)
    assert again.model_dump() == resolved(config).model_dump()


def test_what_a_copy_of_a_loaded_config_names_is_read_and_checked(tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages }}")
    config = resolved(
        RunConfig(output_dir="run", model={"layers": 1, "width": 8, "heads": 2}, data={"train": "a.txt"})
    )

    def with_data(**fields):
        return resolved(config.model_copy(update={"data": config.data.model_copy(update=fields)}))

    assert with_data(chat_template=str(template)).data.chat_template == "{{ messages }}"
    with pytest.raises(InputError, match=r"`data\.chat_template` is"):
        with_data(chat_template=str(template.with_name("gone.jinja")))
