"""Published tokenizers in llama.cpp, and published chat templates in Go."""

import json
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from gguf_writing import write_gguf
from tokenizer_kinds import MARKS, untidy
from unified_trainer.data.tokenizing.loading import load_tokenizer
from unified_trainer_hf.consumers import llama_cpp
from unified_trainer_hf.gguf.modelfile import modelfile
from unified_trainer_hf.gguf.tokenizer_writing import tokenizer_metadata

pytestmark = pytest.mark.slow

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "ibm-granite/granite-4.0-350m")
TEMPLATES = ("smollm2", "qwen2_5", "qwen3", "llama3", "llama3_1", "gemma3", "gemma4", "phi3", "phi4", "lfm2")
GO = """package main

import (
	"encoding/json"
	"os"
	"strings"
	"text/template"
)

func main() {
	var cases []struct {
		Template, System string
		Messages         []struct{ Role, Content string }
	}
	json.NewDecoder(os.Stdin).Decode(&cases)
	texts := []string{}
	for _, one := range cases {
		var text strings.Builder
		if err := template.Must(template.New("").Parse(one.Template)).Execute(&text, one); err != nil {
			panic(err)
		}
		texts = append(texts, text.String())
	}
	json.NewEncoder(os.Stdout).Encode(texts)
}
"""


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp")
@pytest.mark.parametrize("name", MODELS)
def test_a_published_tokenizer_gives_the_same_ids_in_llama_cpp_and_when_read_back(name, tmp_path):
    original = AutoTokenizer.from_pretrained(name)
    metadata = tokenizer_metadata(load_tokenizer(name).source_files(), len(original) + 3)
    file = write_gguf(tmp_path / "model.gguf", metadata)
    text = untidy(0, *MARKS, *original.get_added_vocab(), count=20_000)
    text += (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    back = load_tokenizer(str(file))
    assert llama_cpp.tokenize(file, text) == original.encode(text) == back.encode_chat(text)
    assert back.vocabulary_sha256 == load_tokenizer(name).vocabulary_sha256


@pytest.mark.skipif(not shutil.which("go"), reason="needs Go")
def test_the_modelfiles_template_gives_in_go_what_the_models_own_gives(tmp_path):
    folder, cases, expected = Path(find_spec("trl").origin).parent / "chat_templates", [], []
    names = {"tokenizer.ggml.tokens": ['<"s">', "</s>"]}
    names |= {"tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 1}
    for name in TEMPLATES:
        template = (folder / f"{name}.jinja").read_text(encoding="utf-8")
        in_go = modelfile("a.gguf", names | {"tokenizer.chat_template": template}, system=None).split('"""')[
            1
        ]
        for system, turns in (("", 1), ("", 5), ("Be {{ brief }}.", 1), ("Be brief.", 9)):
            chat = [{"role": "system", "content": system}] * bool(system)
            for turn in range(turns):
                chat.append({"role": ("user", "assistant")[turn % 2], "content": untidy(turn, count=9) + "."})
            cases.append({"Template": in_go, "System": system, "Messages": chat})
            tokens = {"bos_token": '<"s">', "eos_token": "</s>"}
            expected += render_jinja_template(
                [chat], chat_template=template, add_generation_prompt=True, **tokens
            )[0]
    (tmp_path / "main.go").write_text(GO)
    command = ["go", "run", "main.go"]
    done = subprocess.run(
        command, input=json.dumps(cases).encode(), cwd=tmp_path, capture_output=True, check=True
    )
    assert json.loads(done.stdout) == expected
