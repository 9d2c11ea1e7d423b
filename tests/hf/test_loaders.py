"""Windows of joined documents, for training and for validation."""

import inspect
import json

import datasets
import numpy as np
import pytest
from transformers import ByT5Tokenizer

import unified_trainer_hf as hf
from loader_kit import BARE, CASE_1, CASE_9, FIM, A, chat, numbers, pairs, take, training, validation
from support import ROOT, run_python
from unified_trainer_hf.loaders import sources

TOKENIZER = numbers()
HYPHENS = {90: "<fim-prefix>", 91: "<fim-middle>", 92: "<fim-suffix>"}
CODEGEN = {92: "<mask_1>", 93: "<|endoftext|>", 94: "<sep>"}
TEXTS = [{"text": "10 11"}, {"text": "20 21"}]
TWENTY = [{"token_ids": [one] * 3} for one in range(10, 30)]
"""Each fills one window."""
RAGGED = [{"text": " ".join(map(str, range(one, one + one % 7 + 1)))} for one in range(10, 50)]


class Duck:
    eos_token_id, bos_token_id = 2, 1

    def __call__(self, texts):
        return {"input_ids": [[1, *map(int, text.split())] for text in texts]}


def windows(data, tokenizer=TOKENIZER, **changes):
    options = {"seq_length": 4, "fim_rate": 0, "content_field": "text"} | changes
    return hf.ConstantLengthDataset(tokenizer, data, **options)


def rows(*arguments, **changes):
    return sorted(tuple(window.values()) for window in take(windows(*arguments, **changes)))


def train(data, tokenizer=TOKENIZER, **changes):
    return hf.create_train_batches(**training(tokenizer, data, **changes))


def validate(data, **changes):
    return hf.create_validation_batches(**validation(TOKENIZER, data, **changes))


def stream(data):
    return datasets.Dataset.from_list(data).to_iterable_dataset(min(3, len(data))).map(lambda row: row)


def firsts(batches, count):
    return [row[0] for batch in take(batches, count) for row in batch["input_ids"]]


def test_the_signatures():
    def shown(function):
        parameters = inspect.signature(function).parameters.values()
        return ", ".join(
            "*" * (one.kind == one.KEYWORD_ONLY)
            + one.name
            + ("" if one.default is one.empty else f"={getattr(one.default, '__name__', one.default)}")
            for one in parameters
        )

    expected = {
        "create_train_dataloader": "seed, tokenizer, block_size, dataset_path, content_field, fim_rate, "
        "fim_spm_rate, micro_batch_size, load_dataset_fn=load_from_disk_fn, dataset_name=train, "
        "keep_in_memory=False, shuffle_seed=None, source_datasets_to_discard=(), bos_rate=1.0, "
        "num_workers=0, packed_token_cache_path=None",
        "create_validation_dataloader": "accelerator, seed, tokenizer, block_size, dataset, content_field, "
        "fim_rate, fim_spm_rate, micro_batch_size, eval_samples=None, load_dataset_fn=load_from_disk_fn, "
        "dataset_name=__auto__, keep_in_memory=False, source_datasets_to_discard=(), bos_rate=1.0, "
        "varlen=True, shuffle_seed=None, realized_cache_dir=None, packed_token_cache_path=None",
        "create_padded_tensor": "tensor, desired_shape, padding_value=0",
        "prepare_validation_dataloader": "args, tokenizer=None, *data_layout=None",
        "prepare_automodel_text_validation_dataloader": "args, *tokenizer, *data_layout",
        "prepare_multimodal_validation_dataloader": "args, *checkpoint_dir, *data_layout",
        "ConstantLengthDataset": "tokenizer, dataset, infinite=False, seq_length=1024, "
        "num_of_sequences=1024, chars_per_token=3.6, content_field=content, fim_rate=0.5, fim_spm_rate=0.5, "
        "seed=0, label_shift=True, max_sample_length=None, tokens_field=token_ids, "
        "source_datasets_to_discard=(), bos_rate=1.0, return_cu_seqlens=False, seqlen_cap=None",
    }
    assert {name: shown(getattr(hf, name)) for name in expected} == expected
    assert all(callable(getattr(hf, name)) for name in hf.__all__)


def test_the_names_are_lazy_and_only_the_loaders_need_torch():
    code = """if True:
        import sys, types
        import unified_trainer_hf as hf
        hf.create_train_dataloader
        assert not {"torch", "transformers", "datasets"} & set(sys.modules)
        sys.modules["torch"] = None
        tokenizer = types.SimpleNamespace(eos_token_id=2)
        [one] = hf.ConstantLengthDataset(tokenizer, [{"token_ids": [5, 6]}], seq_length=2, fim_rate=0)
        print(one["targets"])
        hf.prepare_validation_dataloader({})
    """
    done = run_python("-c", code)
    assert done.stdout == "[6 2]\n", done.stderr
    assert f"{ROOT}[hf,torch]" in done.stderr and "`prepare_validation_batches`" in done.stderr


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (A, {}, CASE_1),
        (A, {"num_of_sequences": 1}, CASE_1),
        (A, {"return_cu_seqlens": True}, [(*CASE_1[0], [0, 4]), (*CASE_1[1], [0, 3, 4])]),
        (
            A,
            {"label_shift": False},
            [(one, one) for one in ([10, 11, 12, 2], [20, 21, 2, 30], [31, 32, 33, 2])],
        ),
        (TEXTS, {}, [([1, 10, 11, 2], [10, 11, 2, 1])]),
        (TEXTS, {"bos_rate": 0}, [([10, 11, 2, 20], [11, 2, 20, 21])]),
        (TEXTS, {"bos_rate": 0, "tokenizer": Duck()}, [([10, 11, 2, 20], [11, 2, 20, 21])]),
        (
            [row | {"dataset_name": name} for row, name in zip(A, "aba", strict=True)],
            {"source_datasets_to_discard": ["b"]},
            [([10, 11, 12, 2], [11, 12, 2, 30]), ([30, 31, 32, 33], [31, 32, 33, 2])],
        ),
        (
            A,
            {"max_sample_length": 2},
            [([10, 11, 2, 20], [11, 2, 20, 21]), ([21, 2, 30, 31], [2, 30, 31, 2])],
        ),
        (
            [{"token_ids": [10, 2, 11]}, {"token_ids": [20]}],
            {"return_cu_seqlens": True},
            [([10, 2, 11, 2], [2, 11, 2, 20], [0, 4])],
        ),
        ([{"token_ids": []}, A[0], {"token_ids": None}, *A[1:]], {"bos_rate": 0.5}, CASE_1),
        ([row | {"text": "40 41"} for row in A], {}, CASE_1),
    ],
)
def test_windows(data, options, expected):
    assert rows(data, **options) == rows(datasets.Dataset.from_list(data), **options) == expected


def test_a_slow_tokenizer():
    """A byte's id is its value + 3, and the tokenizer adds an EOS, 1, of its own."""
    assert rows([{"text": "abc"}], ByT5Tokenizer()) == [([100, 101, 102, 1], [101, 102, 1, 1])]


def test_rows_that_are_left_out_are_counted():
    data = [
        {"text": text, "dataset_name": name} for text, name in [("", "a"), ("5", "bb"), ("10 11 12", "b")]
    ]
    dataset = windows(data, seq_length=2, max_sample_length=5, source_datasets_to_discard="bb")
    assert take(dataset) == [{"input_ids": [1, 10], "targets": [10, 11]}]
    assert +dataset.counts == {"empty": 1, "discarded": 1, "cut": 1}
    with pytest.warns(UserWarning, match="without the column `dataset_name`"):
        assert rows(A, source_datasets_to_discard=["b"]) == CASE_1


def test_conversations():
    def tokens(messages, tokenizer):
        data = [{"text": []}, {"text": messages}, {"text": messages}]
        return take(windows(data, tokenizer, seq_length=6, num_of_sequences=1), 1)[0]["input_ids"]

    with_template, without = numbers(template=BARE), numbers({50: "user:", 51: "assistant:"})
    assert tokens(chat("10 11"), with_template) == [1, 10, 11, 2, 1, 10]
    assert tokens(chat("10 11", "12"), with_template) == [1, 10, 11, 12, 2, 2]
    with pytest.warns(UserWarning, match="no chat template") as caught:
        assert tokens(chat({"text": "10"}, "12"), without) == [1, 50, 10, 51, 12, 2]
        assert len(caught) == 1
    with pytest.raises(ValueError, match=r"Row 1: .* no `text`"):
        tokens(chat({"image": "a.png"}, "12"), without)


@pytest.mark.parametrize(
    ("words", "spm_rate", "form", "example"),
    [
        (FIM, 0, "(P)X,M", [90, 10, 92, 13, 14, 91, 11, 12]),
        (HYPHENS, 1, "()X,PM", [90, 92, 13, 14, 91, 10, 11, 12]),
        (CODEGEN, 0, "P)X!|)M", [10, 92, 13, 14, 93, 94, 92, 11, 12]),
    ],
)
def test_fim_takes_every_pair_of_cuts(words, spm_rate, form, example):
    document, marks = [10, 11, 12, 13, 14], {"(": [90], ",": [91], ")": [92], "!": [93], "|": [94]}
    expected = set()
    for first, second in zip(*np.triu_indices(6), strict=True):
        parts = marks | {"P": document[:first], "M": document[first:second], "X": document[second:]}
        expected.add((*(token for letter in form for token in parts[letter]), 2))
    options = {"seq_length": len(example) + 1, "label_shift": False, "fim_rate": 1, "fim_spm_rate": spm_rate}
    found = {tuple(row) for row, _ in rows([{"token_ids": document}] * 400, numbers(words), **options)}
    assert found == expected and (*example, 2) in found


def test_the_rates_are_chances_per_document():
    options = {"seq_length": 1, "num_of_sequences": 10**6, "label_shift": False}
    dataset = windows([{"text": "10"}] * 1000, fim_rate=0.3, bos_rate=0.8, **options)
    tokens = [window["input_ids"][0] for window in dataset]
    # Four standard deviations
    assert (tokens.count(90), tokens.count(1)) == pytest.approx((300, 800), abs=58)


def test_training_is_endless():
    assert take(train({"train": [{"token_ids": [5]}]}), 30) == 30 * [
        {"input_ids": [[5, 2, 5, 2]], "targets": [[2, 5, 2, 5]]}
    ]


@pytest.mark.parametrize("shuffle_seed", [None, 1])
@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list, stream])
def test_each_pass_has_each_row_once_in_a_new_order(kind, shuffle_seed):
    found = firsts(train(kind(TWENTY), shuffle_seed=shuffle_seed), 61)
    # A pass's last window waits for its last target, which the next pass brings.
    passes = [found[:20], found[20:40], found[40:60]]
    assert all(sorted(one) == list(range(10, 30)) for one in passes)
    assert len(set(map(tuple, passes))) == 3
    assert ({one[-1] for one in passes} == {29}) == (shuffle_seed is None)


@pytest.mark.parametrize("workers", [2, 3])
def test_workers_change_nothing(workers):
    options = {"fim_rate": 0.5, "bos_rate": 0.5, "shuffle_seed": 3, "micro_batch_size": 3}
    alone, helped = train(RAGGED, **options), train(RAGGED, num_workers=workers, **options)
    assert take(alone, 90) == take(helped, 90)
    assert alone.state_dict() == helped.state_dict()
    ids = stream([{"token_ids": [one + 10] * 3} for one in range(10)])
    found = firsts(train(ids, num_workers=workers), 20)
    assert sorted(found[:10]) == sorted(found[10:]) == list(range(10, 20))


def test_ranks_are_disjoint_and_equally_long():
    whole = take(train(TWENTY, micro_batch_size=2), 10)
    assert [take(train(TWENTY, micro_batch_size=2).shard(rank, 2), 5) for rank in (0, 1)] == [
        whole[::2],
        whole[1::2],
    ]
    ranks = [windows(stream(TWENTY[:9]), label_shift=False).shard(rank, 2) for rank in (0, 1)]
    one, other = ({window["input_ids"][0] for window in rank} for rank in ranks)
    assert (len(one), len(other), len(one | other)) == (4, 4, 8)
    assert [rank.counts["left_over"] for rank in ranks] == [1, 1]
    with pytest.raises(ValueError, match="`rank` is 2"):
        train(A).shard(2, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: train(RAGGED, fim_rate=0.5, shuffle_seed=1, micro_batch_size=5).shard(1, 2),
        lambda: windows(RAGGED[:9], infinite=True, num_of_sequences=2, bos_rate=0.5, return_cu_seqlens=True),
    ],
)
def test_a_state_resumes_anywhere(make):
    unbroken = make()
    steps = [(unbroken.state_dict(), take([batch])[0]) for _, batch in zip(range(30), unbroken, strict=False)]
    for done, (state, _) in enumerate(steps[:-3], 1):
        (resumed := make()).load_state_dict(json.loads(json.dumps(state)))
        assert take(resumed, 3) == [batch for _, batch in steps[done : done + 3]]
    assert take(resumed, 1) == [steps[0][1]]


def test_a_shuffled_stream_resumes_with_its_buffer(monkeypatch):
    monkeypatch.setattr(sources, "SHUFFLE_BUFFER", 8)
    first, resumed = (train(stream(TWENTY[:12]), shuffle_seed=1) for _ in range(2))
    unbroken, before = firsts(first, 12), firsts(first, 3)
    resumed.load_state_dict(first.state_dict())
    assert before + firsts(resumed, 9) == unbroken and sorted(unbroken) == list(range(10, 22))


def test_a_state_of_other_data_is_refused():
    state = train(A).state_dict()
    for changes, message in [({"seed": 1}, "`seed` 0"), ({"tokenizer": numbers({})}, "`tokenizer`")]:
        with pytest.raises(ValueError, match=message):
            train(A, **changes).load_state_dict(state)
    for bad, message in [(state | {"version": 2}, "version 2"), ({}, "not whole"), (None, "not whole")]:
        with pytest.raises(ValueError, match=message):
            train(A).load_state_dict(bad)


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        ([], {}, "gave no tokens"),
        ([{"text": ""}] * 3, {"num_workers": 1}, "gave no tokens"),
        ([{"text": " "}], {"tokenizer": numbers(adds_bos=False)}, "gave no tokens"),
        ([{"text": "5", "dataset_name": "b"}], {"source_datasets_to_discard": ["b"]}, "1 discarded"),
        (iter(A), {}, "only once"),
        (A, {"fim_rate": 0.5, "tokenizer": numbers({})}, "<fim_prefix>"),
        (A, {"fim_rate": 0.5, "tokenizer": Duck()}, "<fim_prefix>"),
        (A, {"tokenizer": None}, "eos_token"),
        (A, {"fim_rate": 50}, "`fim_rate` is 50"),
        (A, {"block_size": 0}, "`block_size` is 0"),
        (A, {"num_workers": -1}, "`num_workers` is -1"),
        (None, {}, "The data is None"),
        ({"test": A}, {}, "no split `train`, only `test`"),
        (datasets.Dataset.from_dict({"body": ["5"]}), {}, "no column `text` .* only `body`"),
        ([{"text": 5}], {}, "Row 0: `text` is a value of type int"),
        ([A[0], {"token_ids": [1.5]}], {}, "Row 1: `token_ids`"),
        (["10 11"], {}, "Row 0 is a value of type str"),
    ],
)
def test_bad_training_input_is_named(data, changes, message):
    with pytest.raises(ValueError, match=message):
        take(train(data, **changes), 9)


def test_varlen():
    [batch] = batches = validate(A)
    assert take(batches) == [CASE_9] and len(batches) == 1
    assert [value.dtype for value in batch.values()] == [np.int64, np.int64, np.int32]
    [capped] = take(validate([{"token_ids": list(range(10, 16))}, A[1]]))
    assert (capped["input_ids"], capped["cu_seqlens"]) == ([[10, 11, 12, 13, 14, 15, 2, 20]], [[0, 4, 7, 8]])


def test_eval_samples_counts_rows():
    def shapes(**changes):
        return [batch["targets"].shape for batch in validate(TWENTY, **changes)]

    assert shapes(eval_samples=5) == [(1, 8), (1, 8)]
    assert shapes(eval_samples=5, varlen=False) == [(2, 4), (2, 4), (1, 4)]
    assert len(shapes(varlen=False)) == 10
    with pytest.warns(UserWarning, match="`eval_samples` is 99, but the data gives 2 rows"):
        assert take(validate(A, eval_samples=99)) == [CASE_9]
    for changes, message in [({"eval_samples": 1}, "a batch takes 2"), ({"block_size": 6}, "the 13 tokens")]:
        with pytest.raises(ValueError, match=message):
            validate(A, **changes)


def test_validation_takes_any_kind_of_data():
    columns = {"token_ids": [row["token_ids"] for row in A]}
    assert stream(A).column_names is None
    table = datasets.Dataset.from_list(A)
    for data in (
        {"validation": A},
        columns,
        stream(A),
        {"val": stream(A)},
        iter(A),
        table.with_format("numpy"),
    ):
        assert pairs(validate(data, varlen=False)) == CASE_1


@pytest.mark.parametrize(
    ("names", "chosen"),
    [("train test Valid", "Valid"), ("train test", "test"), ("val_a valid", None), ("train", None)],
)
def test_the_automatic_split(names, chosen):
    data = {name: A if name == chosen else TWENTY for name in names.split()}
    if chosen:
        assert take(validate(data)) == [CASE_9]
    else:
        with pytest.raises(ValueError, match=names.split()[0]):
            validate(data)


def test_folders_files_and_streams(tmp_path):
    table = datasets.Dataset.from_list([row | {"other": 0} for row in TEXTS])
    datasets.DatasetDict(test=table).save_to_disk(saved := tmp_path / "saved")
    (files := tmp_path / "files").mkdir()
    (files / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table))
    expected = [([1, 10, 11, 2], [10, 11, 2, 1])]
    assert pairs(validate(str(saved), varlen=False, keep_in_memory=True)) == expected
    for path in (saved, files, files / "test.jsonl"):
        assert pairs(validate(str(path), varlen=False, load_dataset_fn=hf.load_streaming_fn)) == expected
    assert list(hf.load_streaming_fn(str(files), "text", False)["test"]) == TEXTS
    calls = []
    validate("name", load_dataset_fn=lambda *given: calls.append(given) or A)
    assert calls == [("name", "text", False)]
    with pytest.raises(FileNotFoundError, match="missing"):
        validate(str(tmp_path / "missing"))
    with pytest.raises(ValueError, match="does not exist"):
        hf.load_streaming_fn(str(tmp_path / "missing"), "text", False)
    with pytest.raises(ValueError, match="load_streaming_fn"):
        validate(str(files))
    with pytest.raises(ValueError, match="line 1 has no `body`, only `text`"):
        list(hf.load_streaming_fn(str(files / "test.jsonl"), "body", False))


def test_a_config(tmp_path):
    TOKENIZER.save_pretrained(tmp_path / "model")
    datasets.Dataset.from_list(A).save_to_disk(tmp_path / "data")
    args = {"dataset": str(tmp_path / "data"), "dataset_path": None, "block_size": 4, "micro_batch_size": 2}
    named = type("Args", (), args | {"teacher_dir": tmp_path / "model"})
    assert take(hf.prepare_validation_batches(named)) == [CASE_9]
    assert pairs(hf.prepare_validation_batches(args, TOKENIZER, data_layout="fixed")) == CASE_1
    for load in ("disk", "load_from_disk", "load_streaming_fn", "unified_trainer_hf.load_from_disk_fn"):
        changes = {"varlen": False, "load_dataset_fn": load}
        assert pairs(hf.prepare_validation_batches(args | changes, TOKENIZER)) == CASE_1
    for changes, options, message in [
        ({}, {}, "no `tokenizer_name` or `model_name_or_path` or `teacher_dir`"),
        ({"teacher_dir": str(tmp_path / "missing")}, {}, "`teacher_dir` .* does not exist"),
        ({"teacher_dir": str(tmp_path / "data")}, {}, "`teacher_dir` .* cannot be loaded"),
        ({}, {"tokenizer": TOKENIZER, "data_layout": "typo"}, "'typo'.*`packed_varlen`"),
        ({"dataset": None}, {"tokenizer": TOKENIZER}, "no `dataset_path` or `dataset`"),
        ({"load_dataset_fn": "dsk"}, {"tokenizer": TOKENIZER}, "`load_dataset_fn` is 'dsk'"),
        ({"load_dataset_fn": "json.nothing"}, {"tokenizer": TOKENIZER}, "cannot be imported"),
    ]:
        with pytest.raises(ValueError, match=message):
            hf.prepare_validation_batches(args | changes, **options)


def test_padding():
    square = np.array([[1, 2], [3, 4]], np.int16)
    padded = hf.create_padded_tensor(square, (3, 3), -1)
    assert padded.tolist() == [[1, 2, -1], [3, 4, -1], [-1, -1, -1]] and padded.dtype == np.int16
    assert hf.create_padded_tensor(square.T, [2, 3]).tolist() == [[1, 3, 0], [2, 4, 0]]
    assert hf.create_padded_tensor(square, [2, 2]) is square
    for array, shape in [(np.array([1, 2]), (3, 2)), (square, (1, 3))]:
        with pytest.raises(ValueError, match="`desired_shape`"):
            hf.create_padded_tensor(array, shape)


@pytest.mark.parametrize(
    ("adds_bos", "opening"),
    [(True, "{{ bos_token }} "), (True, " {{ bos_token }} "), (True, ""), (False, "<s> ")],
)
def test_a_chat_has_one_bos_in_every_loader(tmp_path, adds_bos, opening):
    tokenizer = numbers(template=opening + BARE, adds_bos=adds_bos)
    data = [{"text": chat("10 11", "12 13")}]
    cache = hf.build_packed_token_cache(
        tmp_path / "tokens.bin", tokenizer, data, num_samples=1, seq_length=6, content_field="text"
    )
    options = {"block_size": 6, "micro_batch_size": 1}
    for batches in (
        hf.ConstantLengthDataset(tokenizer, data, seq_length=6, content_field="text", fim_rate=0),
        hf.create_train_batches(**training(tokenizer, data, **options)),
        hf.create_train_batches(**training(tokenizer, None, packed_token_cache_path=cache, **options)),
        hf.create_validation_batches(**validation(tokenizer, data, **options)),
    ):
        assert next(iter(batches))["input_ids"].ravel().tolist() == [1, 10, 11, 12, 13, 2]


def test_a_text_that_was_rendered_beforehand_has_one_bos_or_none():
    for rate, expected in ((1, [1, 10, 11]), (0, [10, 11, 12])):
        arguments = training(numbers(), [{"text": "<s> 10 11 12"}], block_size=3, bos_rate=rate)
        assert take(hf.create_train_batches(**arguments), 1)[0]["input_ids"] == [expected]


def test_a_long_document_is_served_to_its_end():
    arguments = training(numbers(), [{"text": "10 " * 70_000 + "11"}], block_size=70_002)
    assert take(hf.create_train_batches(**arguments), 1)[0]["targets"][0][-3:] == [10, 11, 2]
    [window] = windows([{"text": "10 " * 70_000 + "11"}], numbers(), seq_length=70_002)
    assert window["targets"][-3:].tolist() == [10, 11, 2]
