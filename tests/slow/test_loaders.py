"""The Hugging Face loaders with published tokenizers, a processor and models, which are downloaded."""

import pytest
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer

import unified_trainer_hf as hf
from loader_kit import assert_packed_is_as_alone, chat, take, training, write_samples

pytestmark = pytest.mark.slow

INSTRUCT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
CHATS = [
    {"messages": chat("Hi", "Hello there")},
    {"messages": chat("Count to three.", " One, two, three.", "And on?", "Four.")},
    {"messages": chat("Name a colour.", "Red")},
]


def replies(tokenizer, batch):
    return [tokenizer.decode(row[row != -100]) for row in batch["labels"]]


def test_gpt2():
    tokenizer, data = AutoTokenizer.from_pretrained("openai-community/gpt2"), [{"text": "Hello world"}]
    assert take(hf.create_train_dataloader(**training(tokenizer, data, block_size=3)), 1) == [
        {"input_ids": [[15496, 995, 50256]], "targets": [[995, 50256, 15496]]}
    ]
    with pytest.raises(ValueError, match="<fim_prefix>"):
        hf.create_train_dataloader(**training(tokenizer, data, fim_rate=0.5))


def test_replies_are_found_without_generation_tags():
    args = {"dataset": CHATS, "model_name_or_path": INSTRUCT, "micro_batch_size": 3}
    [batch] = hf.prepare_validation_dataloader(args, data_layout="padded_varlen")
    first, *others = sorted(replies(AutoTokenizer.from_pretrained(INSTRUCT), batch))
    assert others == ["Hello there<|im_end|>\n", "Red<|im_end|>\n"]
    # The newline before a reply may share a token with the space that opens it.
    assert first.removeprefix("\n") == " One, two, three.<|im_end|>\nFour.<|im_end|>\n"


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", INSTRUCT])
def test_a_packed_conversation_scores_as_alone(name, attention):
    args = {"dataset": CHATS, "block_size": 90, "micro_batch_size": 2}
    [batch] = hf.prepare_automodel_text_validation_dataloader(
        args, tokenizer=AutoTokenizer.from_pretrained(INSTRUCT), data_layout="packed_varlen"
    )
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation=attention, dtype="float32")
    # Rounding gives about 1e-4, and attention across conversations more than 10.
    assert_packed_is_as_alone(model, batch, 2e-3)


@pytest.mark.parametrize("layout", ["padded_varlen", "packed_varlen"])
def test_smolvlm(tmp_path, layout):
    conversations = [
        (["Hi"], ["Hello."], ["red.png", "Which colour?"], ["Red."]),
        (["Two and two?"], ["Four."]),
    ]
    args = {"path": write_samples(tmp_path, conversations), "block_size": 1024, "micro_batch_size": 2}
    [batch] = hf.prepare_multimodal_validation_dataloader(args, checkpoint_dir=VISION, data_layout=layout)
    found = replies(AutoProcessor.from_pretrained(VISION).tokenizer, batch)
    assert "".join(found) == "".join(f" {word}.<end_of_utterance>\n" for word in ("Hello", "Red", "Four"))
    assert batch["input_ids"].shape == ((2, 1023) if layout == "padded_varlen" else (1, 1024))
    assert (batch["input_ids"] == 49190).sum() == 13 * 64
    assert batch["pixel_values"].shape == (2, 13, 3, 512, 512) and not batch["pixel_values"][1].any()
    assert batch["pixel_attention_mask"].shape == (2, 13, 512, 512)
    if layout == "packed_varlen":
        assert batch["mm_token_type_ids"][batch["input_ids"] == 49190].all()
        assert not batch["mm_token_type_ids"][batch["labels"] != -100].any()
