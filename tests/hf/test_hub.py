"""Models by name, through the real client, from a small Hub on this machine."""

import hashlib
import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

pytest.importorskip("huggingface_hub")

from support import FIXTURES, cli, flip_a_byte
from unified_trainer.data.readers.files import is_hub_name
from unified_trainer.jobs.export.export import export

NAME = "loom/tiny"


class Hub(ThreadingHTTPServer):
    """It has one model, and keeps each of its commits."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answer)
        self.commits, self.asked = {}, []

    def publish(self, folder):
        self.main = f"{len(self.commits) + 1:040x}"
        files = (file for file in folder.rglob("*") if file.is_file())
        self.commits[self.main] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


class Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.asked.append(path)
        _, is_known, rest = path.partition(f"/{NAME}")
        kind, revision, file = [*rest.split("/", 3)[1:], "", "", ""][:3]
        commit = self.server.main if revision in ("", "main") else revision
        files = self.server.commits.get(commit)
        if not is_known or files is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"})
        if kind == "resolve" and file not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if kind == "resolve":
            return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{ids[file]}"'}, files[file])
        tree = [{"type": "file", "path": name, "oid": ids[name], "size": len(files[name])} for name in files]
        about = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, {}, json.dumps(tree if kind == "tree" else about).encode())

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def model(tmp_path, monkeypatch):
    """In shards, with a pickle beside them. It brings no tokenizer, which would take long to import."""
    monkeypatch.setattr("unified_trainer_hf.export.SHARD_BYTES", 9000)
    export(FIXTURES / "v1" / "run", tmp_path / "model", format="hf")
    for file in (tmp_path / "model").glob("tokenizer*"):
        file.unlink()
    (tmp_path / "model" / "pytorch_model.bin").write_text("never fetched")
    return tmp_path / "model"


@pytest.fixture
def hub(model):
    with Hub() as server:
        server.publish(model)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def command(tmp_path):
    def run(port, *arguments):
        own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path / "home")}
        return cli(*arguments, cwd=tmp_path, env=own | {"no_proxy": "127.0.0.1"})

    return run


def message_of(done):
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    [message] = done.stderr.splitlines()
    return message


def test_an_adapter_keeps_the_name_and_commit_of_its_base(hub, model, command, closed_port, text, tmp_path):
    config = {"output_dir": "run", "backend": "mlx", "model": {"pretrained": NAME, "lora": {}}}
    config |= {"data": {"train": str(text)}, "training": {"max_steps": 2, "jit_compile": False}}
    (tmp_path / "run.json").write_text(json.dumps(config))
    done = command(hub.server_port, "train", "run.json", "--stop-at", "1")
    assert done.returncode == 0, done.stderr
    assert sum("-of-" in path for path in set(hub.asked)) > 1
    assert not any(path.endswith(".bin") for path in hub.asked)

    first = hub.main
    flip_a_byte(max(model.glob("*.safetensors"), key=lambda file: file.stat().st_size))
    hub.publish(model)
    changed = command(hub.server_port, "export", "run", "out", "--base", "model")
    assert "run/checkpoint-1 is an adapter for another base model" in message_of(changed)
    for port, arguments in (
        (hub.server_port, ("train", "run.json")),
        (closed_port, ("export", "run", "peft", "--format", "peft")),
        (closed_port, ("export", "peft", "merged")),
    ):
        done = command(port, *arguments)
        assert done.returncode == 0, done.stderr
    adapter = json.loads((tmp_path / "peft" / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (NAME, first)
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["base_model"] == NAME
    assert f'base_model: "{NAME}"' in (tmp_path / "merged" / "README.md").read_text()


def test_further_chat_templates_are_fetched_and_no_other_subfolder(hub, command, tmp_path):
    export(FIXTURES / "v1" / "run", whole := tmp_path / "whole", format="hf")
    for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "onnx/config.json"):
        (whole / name).parent.mkdir(exist_ok=True)
        (whole / name).write_text(name)
    hub.publish(whole)
    done = command(hub.server_port, "export", NAME, "out")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out/additional_chat_templates/tool_use.jinja").read_text().endswith("tool_use.jinja")
    assert not any("onnx" in path for path in hub.asked)


def test_an_unknown_name(hub, command):
    message = message_of(command(hub.server_port, "export", "loom/huge", "out"))
    assert "loom/huge does not exist here, and the Hub has no such model" in message


def test_without_a_network_only_the_cache_serves(hub, command, closed_port):
    assert "the Hub cannot be reached. Check the network" in message_of(
        command(closed_port, "export", NAME, "a")
    )
    assert command(hub.server_port, "export", NAME, "b").returncode == 0
    done = command(closed_port, "export", NAME, "c")
    assert done.returncode == 0, done.stderr


def test_a_model_with_only_a_pickle(hub, model, command):
    for file in model.glob("model*"):
        file.unlink()
    hub.publish(model)
    assert "has no model.safetensors" in message_of(command(hub.server_port, "export", NAME, "out"))
    assert not any(path.endswith(".bin") for path in hub.asked)


def test_a_mistyped_path_is_no_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qwen").mkdir()
    names = ("gpt2", "Qwen/Qwen2.5-0.5B", "meta-llama/Llama-3.1-8B")
    paths = ("qwen/base", "runs/a", "a/checkpoint-3", "a.pth", "a/b.jsonl", "a/b.txt", "a/b/c", "../a", "/a")
    assert [one for one in names + paths if is_hub_name(Path(one), needs_owner=False)] == list(names)
    assert not is_hub_name(Path("gpt2"))


def test_a_gguf_file_is_named_within_its_model(hub, command, closed_port, tmp_path):
    export(FIXTURES / "v1" / "run", tmp_path / "files" / "small" / "tiny.gguf")
    hub.publish(tmp_path / "files")
    advice = f"Name one of them, such as {NAME}/small/tiny.gguf."
    done = command(hub.server_port, "export", NAME, "out")
    assert done.returncode == 2 and done.stderr.rstrip().endswith(advice)
    assert "the Hub has no such file" in message_of(
        command(hub.server_port, "export", f"{NAME}/a.gguf", "out")
    )
    for port, out in ((hub.server_port, "fetched"), (closed_port, "cached")):
        done = command(port, "export", f"{NAME}/small/tiny.gguf", out)
        assert done.returncode == 0, done.stderr
        assert json.loads((tmp_path / out / "config.json").read_text())["base_model"] == NAME


def test_an_export_keeps_its_prompting_under_its_name(hub, model, command):
    settings = {"format_version": 1, "system_prompt": "Be terse."}
    (model / "prompting.json").write_text(json.dumps(settings))
    hub.publish(model)
    assert command(hub.server_port, "export", NAME, "again", "--format=hf").returncode == 0
    assert json.loads((model.parent / "again" / "prompting.json").read_text()) == settings
