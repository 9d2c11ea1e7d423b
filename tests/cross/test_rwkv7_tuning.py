"""Tuned RWKV-7 models in the `rwkv` package, files of states from elsewhere, and the World chat format."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

import rwkv
from documents import write_jsonl
from golden import TOKENS, WEIGHTS_FILE
from plain_rwkv7 import plain_logits, random_states, save_states
from support import FIXTURES, cross_entropy, lively_weights
from unified_trainer import InputError, evaluate, export, load_config, load_weights, train
from unified_trainer.generation.stops import TextStream
from unified_trainer.jobs.compress import code_file
from unified_trainer.jobs.data.describe import describe_data
from unified_trainer.jobs.prompting import prompter_of
from unified_trainer.jobs.resolve.data import resolve_data_defaults
from unified_trainer.model_io.loading import open_model
from unified_trainer.models import RWKV7Config

BASE = load_weights(WEIGHTS_FILE)
ASKED, ANSWERED = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Low."}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("the loom weaves a long red thread")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    weights = lively_weights(RWKV7Config(layers=1, width=32, head_size=32, vocab_size=65536))
    path = tmp_path_factory.mktemp("world") / "world.pth"
    torch.save({name: torch.from_numpy(x).bfloat16() for name, x in weights.items()}, path)
    return path


def tuning(name, *overrides, base=WEIGHTS_FILE):
    settings = {"output_dir": name, "backend": "torch", "model": {"pretrained": str(base)}}
    settings |= {"data": {"train": "text.txt", "seq_len": 32}, "optimizer": {"warmup_steps": 0}}
    return load_config(
        settings | {"training": {"max_steps": 2, "batch_size": 2, "log_interval": 1}}, *overrides
    )


def tuned(name, *overrides, base=WEIGHTS_FILE, stop_at=None):
    train(tuning(name, *overrides, base=base), progress=False, stop_at=stop_at)
    return [json.loads(line)["loss"] for line in Path(name, "metrics.jsonl").read_text().splitlines()]


def plain_loss(weights):
    ids = np.frombuffer(Path("text.txt").read_bytes(), np.uint8).astype(int)
    return pytest.approx(cross_entropy(plain_logits(weights, ids[:-1]), ids[1:]).mean(), abs=1e-4)


def test_a_state_goes_on_from_a_file_and_runs_in_the_package():
    states = {name: torch.from_numpy(x).bfloat16() for name, x in random_states().items()}
    torch.save(states, "theirs.pth")
    expected = plain_loss(BASE | {name: x.float().numpy() for name, x in states.items()})
    assert evaluate("theirs.pth", "text.txt", base=WEIGHTS_FILE, backend="torch")["loss"] == expected
    assert tuned("run", "model.state_tuning=theirs.pth", stop_at=1) == [expected]
    Path("theirs.pth").unlink()
    train(load_config("run"), progress=False)

    lines = []
    export("run", "ours.pth", adapter=True, verify=True, say=lines.append)
    assert re.search(r"^rwkv +has none +within", "\n".join(lines), re.M)
    written = {name: x.numpy() for name, x in torch.load("ours.pth").items()}
    assert {name: x.shape for name, x in written.items()} == dict.fromkeys(states, (2, 32, 32))
    assert tuned("next", base="run")[0] == plain_loss(BASE | written) != expected
    assert tuned("whole", "model.state_tuning=null", base="run")[0] == plain_loss(BASE | written)
    assert not np.array_equal(load_weights("whole")["head.weight"], BASE["head.weight"])

    export("run", "merged.pth")
    assert tuned("lora", "model.lora={}", base="merged.pth")[0] == plain_loss(BASE | written)
    with pytest.raises(InputError, match="has a tuned initial state"):
        code_file("compress", Path("merged.pth"), Path("text.txt"), Path("text.utrz"), ema=False)
    with pytest.raises(
        InputError, match=r"adapter of `model.state_tuning`, but this run has `model.lora` and"
    ):
        tuned("both", "model.lora={}", base="run")
    with pytest.raises(InputError, match="has LoRA, which is always merged"):
        export("lora", "lora.pth", adapter=True)


@pytest.mark.parametrize(
    ("states", "overrides", "message"),
    [
        (
            random_states(layers=3),
            (),
            r"has 3 states of \[2, 32, 32\], but .* needs 2 states of \[2, 32, 32\]",
        ),
        (random_states(shape=(1, 64, 64)), (), r"has 2 states of \[1, 64, 64\]"),
        ({name: x * np.inf for name, x in random_states().items()}, (), "a state that is not finite"),
        (random_states() | {"blocks.0.att.offset": np.zeros(1)}, (), "has `blocks.0.att.offset`, but"),
        (random_states(), ["model.state_tuning=states.st"], "whose states are transposed"),
        (
            random_states(),
            ["model.state_tuning=absent.pth"],
            "is absent.pth, which is no file",
        ),
        (random_states(), ["optimizer.name=muon"], "is muon, but `model.state_tuning` alone"),
        (random_states(), ["model.pretrained=states"], "holds only tuned states"),
        (random_states(), ["model={type: rwkv7, layers: 1, width: 64, pretrained: null}"], "needs a model"),
        (random_states(), ["model={state_tuning: false, quantization: {}}"], "`model.lora` or `model.state_"),
    ],
)
def test_states_that_cannot_be_tuned_are_refused(states, overrides, message):
    for name in ("states", "states.st"):
        save_states(name, states)
    with pytest.raises(InputError, match=message):
        tuned("run", "model.state_tuning=states", *overrides)


def test_a_file_and_its_wider_copy_are_quantized_alike():
    narrow = {name: torch.from_numpy(x).bfloat16() for name, x in BASE.items()}
    torch.save(narrow, "narrow.pth")
    torch.save({name: x.float() for name, x in narrow.items()}, "wide.pth")
    settings = ("model.lora.rank=2", "model.quantization.bits=4")
    assert tuned("wide", *settings, base="wide.pth") == tuned("narrow", *settings, base="narrow.pth")


def test_a_stored_state_run_opens_and_goes_on():
    fixture = FIXTURES / "rwkv7-state-v1"
    expected = json.loads((fixture / "expected.json").read_text())
    logits = plain_logits(load_weights(fixture / "run"), TOKENS[0])
    assert_allclose(logits[-1, :8], expected["logits"], rtol=0, atol=1e-5)
    export(fixture / "state.safetensors", "merged.safetensors", format="rwkv", base=WEIGHTS_FILE)
    np.testing.assert_equal(load_weights("merged.safetensors"), load_weights(fixture / "run"))
    branch = [
        f"checkpoint.branch_from={fixture / 'run'}",
        "training.max_steps=4",
        "optimizer.schedule=constant",
    ]
    assert tuned("run", "model.state_tuning=true", *branch) == pytest.approx(expected["losses"][2:], rel=1e-4)


def shown(world, *records):
    write_jsonl(Path("chats.jsonl"), records)
    config = tuning("run", "data={train: chats.jsonl, tokenizer: rwkv_world, seq_len: 96}", base=world)
    [[runs]] = describe_data(config, samples=1, progress=False).samples
    text = "".join(f"[{text}]" if trained else text for text, trained in runs)
    return [text.replace("<|rwkv_tokenizer_end_of_text|>", "<0>")]


def test_only_replies_train_in_the_world_format(world):
    system, untidy = {"role": "system", "content": " Be brief.\n"}, {**ASKED, "content": "A\r\n\r\n\nB "}
    messages = [system, untidy, {**ANSWERED, "content": " One.\n\nTwo.\n"}, ASKED, ANSWERED]
    assert shown(world, {"messages": messages}) == [
        "System: Be brief.\n\nUser: A\nB\n\nAssistant:[ One.\n\nTwo.\n\nUser:] Tide?\n\nAssistant:[ Low.<0>]"
    ]
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
    calling, result = {**ANSWERED, "content": "", "tool_calls": [call]}, {"role": "tool", "content": "0.2"}
    assert shown(world, {"messages": [ASKED, calling, result, result, ANSWERED]}) == [
        'User: Tide?\n\nAssistant:[ <tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n'
        "</tool_call>\n\nUser:] <tool_response>\n0.2\n</tool_response>\n<tool_response>\n0.2\n"
        "</tool_response>\n\nAssistant:[ Low.<0>]"
    ]
    assert shown(world, {"question": "Tide?", "answer": "Low."}) == ["User: Tide?\n\nAssistant:[ Low.<0>]"]
    assert shown(world, {"messages": [{**system, "content": ""}, ANSWERED]}) == ["Assistant:[ Low.<0>]"]
    assert shown(world, {"messages": [ANSWERED]}) == ["Assistant:[ Low.<0>]"]
    assert shown(world, {"text": "Plain text."}) == ["Plain[ text.<0>]"]


def test_qlora_on_world_chats_has_the_packages_ids_and_runs_there(world):
    theirs = TRIE_TOKENIZER(str(Path(rwkv.__file__).with_name("rwkv_vocab_v20230424.txt")))
    write_jsonl(Path("chats.jsonl"), [{"messages": [ASKED, ANSWERED] * 2}])
    data, prompt = (
        "data={train: chats.jsonl, tokenizer: rwkv_world, seq_len: 96}",
        "User: Tide?\n\nAssistant:",
    )
    ids = np.array([*theirs.encode(f"{prompt} Low.\n\n{prompt} Low."), 0])
    asked, replied = len(theirs.encode(prompt)), len(theirs.encode(f"{prompt} Low.\n\nUser:"))
    targets = np.r_[asked:replied, len(ids) - 3 : len(ids)]
    expected = cross_entropy(plain_logits(load_weights(world), ids)[targets - 1], ids[targets]).mean()
    assert evaluate(world, "chats.jsonl", backend="torch")["loss"] == pytest.approx(expected, abs=1e-4)
    losses = tuned("run", data, "model={lora: {}, quantization: {bits: 8, group_size: 32}}", base=world)
    assert losses[0] == pytest.approx(expected, abs=0.02) and losses[1] < losses[0]

    assert prompter_of(open_model(world)).of_text("Tide?").text == "Tide?"
    for prompter in (prompter_of(open_model("run")), prompter_of(open_model(world), chat=True)):
        assert prompter.of_text("Tide?").tokens == theirs.encode(prompt)
        stream = TextStream(ending := prompter.ending())
        pieces = [b" ", b"A User:", b"\n\n", b" B", b"\n\n", b"User", b":"]
        assert "".join(map(stream.add, pieces)) == "A User:\n\n B"
        assert stream.has_stopped and ending.ids == {0}
    lines = []
    export("run", "merged.pth", verify=True, say=lines.append)
    assert re.search(r"^rwkv +same +within", "\n".join(lines), re.M)


def test_a_continued_run_has_the_world_format_only_if_it_began_with_it(world):
    write_jsonl(Path("pairs.jsonl"), [{"question": "Tide?", "answer": "Low."}])
    unset = tuning("run", "data={train: pairs.jsonl, tokenizer: rwkv_world}", base=world)
    new = resolve_data_defaults(unset, None)
    assert new.data.chat_template == resolve_data_defaults(unset, new).data.chat_template == "rwkv_world"
    assert resolve_data_defaults(unset, unset).data.chat_template is None
