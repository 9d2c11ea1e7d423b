"""No control character of a user's reaches the terminal."""

import json
import os
import pty
import sys

import pytest

from support import ROOT, cli, run_python
from unified_trainer.cli.generate import print_sample
from unified_trainer.utils.terminal import escaped

ESCAPE, SHOWN = "\x1b]0;owned\x07", r"\x1b]0;owned\x07"
CONFIG = ROOT / "examples" / "llama.yaml"

FAILING = f"""
import threading, warnings
from unified_trainer.cli import app, main

@app.command()
def fail():
    warnings.warn({ESCAPE!r})
    thread = threading.Thread(target=lambda: getattr(app, {ESCAPE!r}))
    thread.start(), thread.join()
    raise ValueError({ESCAPE!r})

main()
"""


def test_control_characters_are_written_out_and_other_text_is_kept():
    assert escaped("a\x1b[2J\r\x08\x7f\x9b\u202e\udc9b") == r"a\x1b[2J\r\x08\x7f\x9b\u202e\udc9b"
    text = "größe\t日本語\n👩\u200d🔬 C:\\data"
    assert escaped(text) == text


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("train", "keys.json"), 2),
        (("data", CONFIG, "data.train=columns.jsonl", "data.content_field=body"), 2),
        (("data", CONFIG, f"data.train={ESCAPE}.txt"), 0),
        (("init", "pretrain", f"{ESCAPE}.yaml"), 0),
        (("schema", ESCAPE), 2),
    ],
    ids=["key", "column", "data-file", "result", "usage"],
)
def test_an_escape_character_in_a_name_is_shown_as_text(tmp_path, arguments, code):
    (tmp_path / "keys.json").write_text(json.dumps({"training": {ESCAPE: 1}}))
    (tmp_path / "columns.jsonl").write_text(json.dumps({ESCAPE: "word"}) + "\n")
    (tmp_path / f"{ESCAPE}.txt").write_text("word " * 2000)
    done = cli(*arguments, cwd=tmp_path)
    assert done.returncode == code, done.stderr
    assert SHOWN in done.stdout + done.stderr
    assert not {"\x1b", "\x07"} & set(done.stdout + done.stderr)


def test_warnings_and_tracebacks_show_it_as_text():
    done = run_python("-c", FAILING, "fail")
    assert done.returncode == 1
    for start in ("UserWarning: ", "has no attribute '", "ValueError: "):
        assert start + SHOWN in done.stderr
    assert "\x1b" not in done.stderr


def test_generated_text_is_escaped_for_a_terminal_and_exact_in_a_file(tmp_path, monkeypatch):
    master, slave = pty.openpty()
    with (
        os.fdopen(slave, "w") as terminal,
        (tmp_path / "sample").open("w") as file,
        monkeypatch.context() as patch,
    ):
        for stream in (terminal, file):
            patch.setattr(sys, "stdout", stream)
            print_sample("a", ["\x1b", "[2J"])
        seen = b""
        while not seen.endswith(b"\n"):
            seen += os.read(master, 100)
    os.close(master)
    assert seen == b"a\\x1b[2J\r\n"
    assert (tmp_path / "sample").read_text() == "a\x1b[2J\n"
