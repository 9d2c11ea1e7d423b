"""The commands of docs/shipping.md, on a tiny run."""

import re

import pytest

from support import ROOT, shell

pytest.importorskip("peft")


def test_the_commands_run_in_order(bases, tunes):
    tunes.train("runs/finetune", f"model.pretrained={bases['llama']}", "model.lora={rank: 2}", stop_at=1)
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs" / "shipping.md").read_text(), re.M | re.S)
    shell("\n".join(["exec </dev/null >output", *blocks]), tunes.folder)
    output = (tunes.folder / "output").read_text(errors="replace")  # A random model writes any bytes.
    assert re.findall(r"^(\S+) +same +within .* same$", output, re.M)[:3] == [
        *["llama.cpp"] * 2,
        "Transformers",
    ]
    assert "FROM ./model.gguf" in (tunes.folder / "ship" / "Modelfile").read_text()
