"""Whole conversations, padded and packed, without and with images."""

import json

import datasets
import numpy as np
import pytest
from transformers import CLIPImageProcessor, LlavaProcessor

import unified_trainer_hf as hf
from loader_kit import BARE, WITH_IMAGES, chat, numbers, save_processor, take, write_samples
from toy_tokenizer import byte_pairs
from unified_trainer.data.packing.bins import pack_evenly

TOKENIZER = numbers(template=BARE)
CHATS = [{"messages": chat("10 11", "12")}, {"messages": chat("20", "21")}]
CASE_15 = {
    "input_ids": [[10, 11, 12, 20, 21, 0]],
    "labels": [[-100, 12, 2, 21, 2, -100]],
    "position_ids": [[0, 1, 2, 0, 1, 0]],
    **dict.fromkeys(("segment_ids", "_packed_seq_ids"), [[1, 1, 1, 2, 2, 0]]),  # noqa: RUF024
    **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), [0, 3, 5, 6]),  # noqa: RUF024
    **dict.fromkeys(("max_length_q", "max_length_k"), 3),
}
IMAGE = [81, 82, 80, 80, 81]
ONE, NONE = (["red.png", "10"], ["11"]), (["20"], ["21"])
TWO = (["lime.png"], ["30"], ["blue.png"], ["31"])


def texts(data, layout, tokenizer=TOKENIZER, **args):
    args = {"dataset_path": data, "block_size": 6, "micro_batch_size": 2} | args
    return hf.prepare_validation_batches(args, tokenizer, data_layout=f"{layout}_varlen")


def by_row(batch):
    return sorted(zip(*batch.values(), strict=True))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    checkpoint = save_processor(tmp_path_factory.mktemp("processor"))

    def load(folder, layout, **args):
        args = {"path": folder, "max_sample_length": 24, "micro_batch_size": 3} | args
        return hf.prepare_multimodal_validation_batches(
            args, checkpoint_dir=checkpoint, data_layout=f"{layout}_varlen"
        )

    return load


@pytest.mark.parametrize(("tokenizer", "pad"), [(TOKENIZER, 0), (numbers(template=BARE, pad=None), 2)])
def test_padded(tokenizer, pad):
    [batch] = texts(CHATS, "padded", tokenizer)
    assert {key: value.dtype for key, value in batch.items()} == {
        "input_ids": np.int64,
        "labels": np.int64,
        "attention_mask": np.int64,
        "padding_mask": bool,
    }
    assert by_row(*take([batch])) == [
        ([10, 11, 12], [-100, 12, 2], [1, 1, 1], [False, False, False]),
        ([20, 21, pad], [21, 2, -100], [1, 1, 0], [False, False, True]),
    ]


def test_packed():
    [batch] = batches = texts(CHATS, "packed")
    assert take(batches) == [CASE_15]
    assert (batch["cu_seq_lens_q"].dtype, batch["position_ids"].dtype) == (np.int32, np.int64)
    [apart] = take(texts(CHATS, "packed", block_size=4))
    assert apart.keys() == CASE_15.keys()
    assert (apart["segment_ids"], apart["cu_seq_lens_q"]) == ([[1, 1, 1, 0], [1, 1, 0, 0]], [0, 3, 4, 6, 8])
    [full] = take(texts([{"messages": chat("20", "21")}] * 4, "packed", block_size=4))
    assert full["cu_seq_lens_k"] == [0, 2, 4, 6, 8]


def test_the_emptiest_pack_is_filled():
    assert pack_evenly([2, 5, 3, 4, 1], 6) == [[1], [3, 4], [2, 0]]


def test_eval_samples_counts_conversations_or_packs():
    data = [{"messages": chat(str(one), "21")} for one in range(30, 39)]

    def first_tokens(layout, **args):
        return [row[0] for batch in take(texts(data, layout, **args)) for row in batch["input_ids"]]

    assert len(first_tokens("padded", eval_samples=5)) == 5
    assert len(first_tokens("packed", eval_samples=2)) == 2
    assert first_tokens("padded") == first_tokens("padded", seed=42) != first_tokens("padded", seed=1)
    with pytest.warns(UserWarning, match="gives 3 packs"):
        assert len(first_tokens("packed", eval_samples=4)) == 3


def test_long_conversations_are_cut_and_those_without_a_reply_counted():
    with pytest.warns(UserWarning, match="1 conversations have no reply"):
        batches = texts([CHATS[0], {"messages": chat("5")}], "padded", block_size=3)
    assert take(batches)[0]["labels"] == [[-100, 12]]
    assert +batches.counts == {"cut": 1, "without_reply": 1}


def test_files_folders_and_splits(tmp_path):
    table = datasets.Dataset.from_list(CHATS)
    other = datasets.Dataset.from_list(CHATS[:1])
    datasets.DatasetDict(train=other, test=table).save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "chats.parquet")
    roles = {"user": "human", "assistant": "gpt"}
    share_gpt = [
        {"conversations": [{"from": roles[one["role"]], "value": one["content"]} for one in row["messages"]]}
        for row in CHATS
    ]
    (tmp_path / "chats.json").write_text(json.dumps(share_gpt))
    for name in ("saved", "chats.parquet", "chats.json"):
        assert take(texts(str(tmp_path / name), "packed", val_dataset_name="__auto__")) == [CASE_15]
    (tmp_path / "bad.jsonl").write_text(f'{json.dumps(CHATS[0])}\n{{"messages": [5]}}\n')
    for data, options, message in [
        (tmp_path / "saved", {}, "no split `validation`, only `train`, `test`"),
        ({"train": CHATS}, {"val_dataset_name": "__auto__"}, "no single one is for validation"),
        (tmp_path / "bad.jsonl", {}, "bad.jsonl, line 2: Message 1"),
        ("missing.jsonl", {}, "does not exist"),
        ([{"text": "5"}], {}, "no `messages` or `conversations`"),
        ([], {}, "no conversation with a reply"),
        (CHATS, {"tokenizer": numbers()}, "needs a chat template"),
    ]:
        with pytest.raises(ValueError, match=message):
            texts(data, "packed", **options)


def test_tools_reach_the_template_and_only_replies_are_targets():
    tokenizer, tools = byte_pairs(), [{"type": "function", "function": {"name": "weave"}}]
    data = [{"messages": chat("Hi", " Hello", "Red?", "Yes"), "tools": tools}]
    [batch] = texts(data, "padded", tokenizer, block_size=300)
    assert '"name": "weave"' in tokenizer.decode(batch["input_ids"][0])
    assert tokenizer.decode(batch["labels"][batch["labels"] != -100]) == " Hello</s>\nYes</s>\n"


def test_each_reply_is_an_example_if_the_template_rewrites_earlier_turns():
    template = BARE.replace("{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else 9 }}")
    data = [{"messages": chat("10", "11", "20", "21")}]
    [batch] = take(texts(data, "padded", numbers(template=template), eval_samples=1))
    assert batch["input_ids"] == [[10, 11, 0, 0, 0], [10, 9, 2, 20, 21]]
    assert batch["labels"] == [[11, 2, -100, -100, -100], [-100, -100, -100, 21, 2]]


def colours(batch):
    """Of each tile, as its strongest channel. -1 is a tile of padding."""
    means = batch["pixel_values"].mean((-1, -2))
    return np.where(means.any(-1), means.argmax(-1), -1).tolist()


def test_images_padded(images, tmp_path):
    [batch] = images(write_samples(tmp_path, [ONE, NONE, TWO]), "padded")
    rows = [
        ([7, *IMAGE, 10, 2, 8, 11], [-100] * 8 + [11, 2]),
        ([7, 20, 2, 8, 21], [-100] * 3 + [21, 2]),
        ([7, *IMAGE, 2, 8, 30, 2, 7, *IMAGE, 2, 8, 31], [*[-100] * 7, 30, 2, *[-100] * 8, 31, 2]),
    ]
    assert batch["input_ids"].tolist() == [ids + [0] * (23 - len(ids)) for ids, _ in rows]
    assert batch["labels"].tolist() == [labels + [-100] * (23 - len(labels)) for _, labels in rows]
    assert batch["attention_mask"].sum(1).tolist() == [10, 5, 19]
    assert colours(batch) == [[0, -1], [-1, -1], [1, 2]]
    assert batch["pixel_attention_mask"].shape == (3, 2, 8, 8)


def test_images_packed(images, tmp_path):
    folder = write_samples(tmp_path, [NONE, ONE])
    [batch] = images(folder, "packed", packing={"pack_size": 16}, pack_size=99)
    assert batch["input_ids"].tolist() == [[7, *IMAGE, 10, 2, 8, 11, 7, 20, 2, 8, 21, 0]]
    assert batch["position_ids"].tolist() == [[*range(10), *range(5), 0]]
    assert batch["mm_token_type_ids"].tolist() == [[0, 1, 1, 1, 1, 1] + [0] * 10]
    assert batch["cu_seq_lens_q"].tolist() == [0, 10, 15, 16] and colours(batch) == [[0], [-1]]
    assert "pixel_attention_mask" in batch and "attention_mask" not in batch
    [loose] = images(folder, "packed", pack_size=16, packing_ratio=0.75)
    assert loose["segment_ids"].sum(1).tolist() == [10, 5]


def test_a_processor_that_adds_a_bos_and_lists_its_images(tmp_path):
    tokenizer = numbers({80: "<image>"})
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    pixels = CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    LlavaProcessor(pixels, tokenizer, patch_size=8, chat_template=WITH_IMAGES).save_pretrained(tmp_path)
    args = {"path": write_samples(tmp_path / "data", [NONE, TWO]), "block_size": 18}
    [batch] = hf.prepare_multimodal_validation_batches(
        args, checkpoint_dir=tmp_path, data_layout="packed_varlen"
    )
    assert batch["input_ids"].tolist() == [[1, 7, 80, 2, 8, 30, 2, 7, 80, 2, 8, 31, 1, 7, 20, 2, 8, 21]]
    assert batch["labels"].tolist() == [[*[-100] * 4, 30, 2, *[-100] * 4, 31, 2, *[-100] * 4, 21, 2]]
    assert batch["mm_token_type_ids"].nonzero()[1].tolist() == [2, 8] and colours(batch) == [1, 2]


def test_sources_take_turns(images, tmp_path):
    sources = [{"dataset": "a"}] * 3 + [{"dataset": "b"}, {"dataset": "b", "revision": "2"}]
    folder = write_samples(tmp_path, [([str(one)], ["9"]) for one in range(10, 15)], sources)
    batches = images(folder, "padded", eval_samples=4)
    assert [batch["input_ids"][:, 1].tolist() for batch in batches] == [[10, 13, 14], [11]]


def test_overlong_samples_are_skipped_and_counted(images, tmp_path):
    folder = write_samples(tmp_path, [ONE, TWO, NONE])
    with pytest.warns(UserWarning, match="1 samples have more than 11 tokens"):
        batches = images(folder, "padded", max_sample_length=11)
    assert batches.counts["overlong"] == 1 and batches[0]["attention_mask"].sum(1).tolist() == [10, 5]
    with pytest.raises(ValueError, match="No sample is left"):
        images(folder, "packed", pack_size=4)


def test_a_bad_image_folder_is_refused(images, tmp_path):
    folder = write_samples(tmp_path, [ONE])
    for count in (0, 2):
        with pytest.raises(ValueError, match=f"`eval_samples` is {count}"):
            images(folder, "padded", eval_samples=count)
    (folder / "red.png").write_bytes((folder / "red.png").read_bytes()[:60])
    with pytest.raises(ValueError, match=r"Sample 0 of .*red.png cannot be read"):
        images(folder, "padded")
    (folder / "red.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"red\.png"):
        images(folder, "padded")
    (folder / "samples.json").write_text((folder / "samples.json").read_text().replace("red", "../red"))
    with pytest.raises(ValueError, match="is outside"):
        images(folder, "padded")
    (folder / "manifest.json").write_text('{"sample_count": 2}')
    with pytest.raises(ValueError, match="`sample_count` is 2"):
        images(folder, "padded")


def test_a_checkpoints_own_code_is_not_run(tmp_path):
    folder, checkpoint = write_samples(tmp_path / "data", [ONE]), tmp_path / "model"
    checkpoint.mkdir()
    (checkpoint / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (checkpoint / "processor_config.json").write_text('{"auto_map": {"AutoProcessor": "own.Own"}}')
    with pytest.raises(ValueError, match="custom code"):
        hf.prepare_multimodal_validation_batches(
            {"path": folder}, checkpoint_dir=checkpoint, data_layout="padded_varlen"
        )
    assert not (tmp_path / "ran").exists()
