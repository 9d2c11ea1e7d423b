"""The packed token cache, the realized cache, and their frozen forms."""

import json
import shutil

import datasets
import numpy as np
import pytest

import unified_trainer_hf as hf
from loader_kit import BARE, CASE_9, A, chat, numbers, pairs, take, training, validation
from support import FIXTURES, flip_a_byte, snapshot
from unified_trainer_hf.loaders.windows import DocumentEncoder

FROZEN = FIXTURES / "loaders-v1"
TOKENIZER = numbers()
CASE_12 = [([10, 11, 12], [11, 12, 2]), ([20, 21, 2], [21, 2, 30])]


class Counting:
    """Has no part that a new release of a library could change."""

    eos_token_id, vocab, calls = 2, {"</s>": 2}, 0

    def __call__(self, texts):
        self.calls += 1
        return {"input_ids": [[*map(int, text.split())] for text in texts]}


def train(path, tokenizer=TOKENIZER, **changes):
    options = {"packed_token_cache_path": path, "block_size": 3, "micro_batch_size": 2} | changes
    return hf.create_train_batches(**training(tokenizer, None, **options))


def realized(tokenizer, path, folder, **changes):
    arguments = validation(tokenizer, str(path), realized_cache_dir=folder, **changes)
    return take(hf.create_validation_batches(**arguments))


def save(path, *texts):
    datasets.Dataset.from_dict({"text": list(texts)}).save_to_disk(path)
    return path


@pytest.mark.parametrize("name", ["minimal.bin", "tokens.bin", "checked.bin"])
def test_the_token_cache_by_every_route(name):
    path = FROZEN / name
    batches = iter(train(path))
    assert [pairs([next(batches)]) for _ in range(5)] == 5 * [CASE_12]
    expected = [{"input_ids": [[10, 11, 12], [20, 21, 2]], "targets": [[11, 12, 2], [21, 2, 30]]}]
    args = {"packed_token_cache_path": path, "block_size": 3, "micro_batch_size": 2}
    assert take(hf.prepare_validation_batches(args, TOKENIZER)) == expected
    assert take(hf.create_validation_batches(**validation(TOKENIZER, None, **args))) == expected
    assert pairs(hf.prepare_validation_batches(args | {"eval_samples": 1}, TOKENIZER)) == CASE_12[:1]


def test_the_builder_writes_the_frozen_form(tmp_path):
    options = {"num_samples": 2, "seq_length": 4, "shuffle_seed": None}
    path = hf.build_packed_token_cache(tmp_path / "new" / "tokens.bin", TOKENIZER, {"train": A}, **options)
    assert np.fromfile(path, "<u4").tolist() == [10, 11, 12, 2, 20, 20, 21, 2, 30, 31]
    before = snapshot(path.parent)
    with pytest.raises(ValueError, match="no tokens"):
        hf.build_packed_token_cache(path, TOKENIZER, [], **options)
    for name, frozen in (("tokens.bin", "tokens.bin"), ("tokens.bin.json", "checked.bin.json")):
        file = path.parent / name
        assert (FROZEN / frozen).read_bytes() == before[file][0] == file.read_bytes()


def test_a_built_cache_repeats_shuffles_and_resumes(tmp_path):
    data = [{"token_ids": [one] * 3} for one in range(10, 30)]
    path = hf.build_packed_token_cache(tmp_path / "tokens.bin", TOKENIZER, data, num_samples=40, seq_length=4)
    stored = np.fromfile(path, "<u4").reshape(40, 5)
    assert (stored[:-1, -1] == stored[1:, 0]).all() and (stored[:, 3] == 2).all()
    first, second = stored[:, 0].reshape(2, 20).tolist()
    assert sorted(first) == sorted(second) == list(range(10, 30)) != first != second
    whole = take(train(path), 40)
    one, other = np.array([batch["input_ids"] for batch in whole])[..., 0].reshape(2, 40).tolist()
    assert sorted(one) == sorted(other) == sorted(first + second) and first + second != one != other
    paused, resumed = train(path).shard(1, 2), train(path)
    assert take(paused, 3) == whole[1:6:2]
    resumed.load_state_dict(json.loads(json.dumps(paused.state_dict())))
    assert take(resumed, 30) == whole[6:36]


def test_a_bad_token_cache_is_refused(tmp_path):
    path, sidecar = tmp_path / "tokens.bin", tmp_path / "tokens.bin.json"
    for file in (path, sidecar):
        with pytest.raises(FileNotFoundError, match=file.name):
            train(path)
        shutil.copy(FROZEN / file.name, file)
    with pytest.raises(ValueError, match="`block_size` is 5"):
        train(path, block_size=5)
    with pytest.raises(ValueError, match="another tokenizer"):
        train(path, numbers({10: "11", 11: "10"}))
    good = json.loads(sidecar.read_text())
    for changes, message in [
        ({"status": "writing"}, "'writing'"),
        ({"num_samples": 3}, "40 bytes"),
        ({"seq_length": "4"}, "`seq_length`"),
        ({"version": 2}, "version 2"),
    ]:
        sidecar.write_text(json.dumps(good | changes))
        with pytest.raises(RuntimeError, match=message):
            train(path)
    sidecar.write_text("{")
    with pytest.raises(RuntimeError, match="no JSON"):
        train(path)


def test_a_damaged_token_cache_is_never_served(tmp_path):
    path = hf.build_packed_token_cache(tmp_path / "tokens.bin", TOKENIZER, A, num_samples=40, seq_length=4)
    flip_a_byte(path)
    with pytest.raises(RuntimeError, match=r"tokens\.bin is damaged.*Build it again"):
        train(path)
    with pytest.raises(RuntimeError, match=r"tokens\.bin is damaged"):
        hf.prepare_validation_batches({"packed_token_cache_path": path, "block_size": 3}, TOKENIZER)


@pytest.mark.filterwarnings("ignore:.* is damaged")
def test_a_damaged_realized_cache_is_built_again(tmp_path):
    rows = [{"token_ids": list(range(3, 3000))}]
    read = lambda: realized(Counting(), "A", tmp_path, load_dataset_fn=lambda *_: rows)  # noqa: E731
    expected, [file] = read(), tmp_path.glob("*.npz")
    whole = file.read_bytes()
    flags = whole.rindex(b"PK\x01\x02") + 8
    for damaged in (
        whole[:4096] + bytes(12288) + whole[16384:],
        whole.replace(b"(374, 9)", b"(174, 9)"),
        whole[:flags] + b"\x01" + whole[flags + 1 :],
    ):
        assert damaged != whole
        file.write_bytes(damaged)
        assert read() == expected


def test_a_realized_cache_with_two_bos_is_built_again(tmp_path, monkeypatch):
    tokenizer, rows = numbers(template="<s> " + BARE), [{"text": chat("10 11 12 13 14", "15 16 17")}]
    read = lambda: realized(tokenizer, "A", tmp_path, load_dataset_fn=lambda *_: rows)  # noqa: E731
    with monkeypatch.context() as patch:  # As the first release tokenized
        patch.setattr(DocumentEncoder, "_adds_bos", False)
        assert read()[0]["input_ids"][0][:3] == [1, 1, 10]
    assert read()[0]["input_ids"][0][:3] == [1, 10, 11]


def test_the_realized_cache_follows_the_data(tmp_path):
    tokenizer, data, cache = (
        Counting(),
        save(tmp_path / "data", "10 11 12", "20 21", "30 31 32 33"),
        tmp_path / "c",
    )
    assert realized(tokenizer, data, cache) == realized(tokenizer, data, cache) == [CASE_9]
    assert tokenizer.calls == 1
    [file] = cache.glob("*.npz")
    with np.load(file, allow_pickle=False) as arrays:
        assert dict(arrays)["version"] == 1
    shutil.rmtree(data)
    save(data, "10 11 13", "20 21", "30 31 32 33")
    assert realized(tokenizer, data, cache)[0]["input_ids"] == [[10, 11, 13, 2, 20, 21, 2, 30]]
    file.write_bytes(file.read_bytes()[:100])
    with pytest.warns(UserWarning, match="damaged"):
        assert realized(tokenizer, data, cache)[0]["input_ids"] == [[10, 11, 13, 2, 20, 21, 2, 30]]


def test_the_realized_cache_follows_the_vocabulary_the_template_and_the_options(tmp_path):
    data, cache = save(tmp_path / "data", "a a a a a a a a"), tmp_path / "cache"
    for one in (4, 5, 4):
        assert realized(numbers({one: "a"}), data, cache)[0]["targets"] == [[one] * 8]
    assert len(list(cache.glob("*.npz"))) == 2
    for size in (1, 2):
        assert len(realized(numbers({4: "a"}), data, cache, varlen=False, micro_batch_size=size)) == 2 // size
    assert len(list(cache.glob("*.npz"))) == 3
    assert realized(numbers({4: "a"}), data, cache, bos_rate=0)[0]["targets"] == [[4] * 7 + [2]]
    chats = save(tmp_path / "chats", chat("10 11 12 13 14", "15 16 17"))
    assert realized(numbers(template=BARE), chats, cache)[0]["targets"][0][:2] == [10, 11]
    assert realized(numbers(template="9 " + BARE), chats, cache)[0]["targets"][0][:2] == [9, 10]


def test_a_tokenizer_without_a_vocabulary_is_not_cached(tmp_path):
    (tokenizer := Counting()).vocab = {}
    with pytest.warns(UserWarning, match="nothing is cached"):
        assert realized(tokenizer, "A", tmp_path, load_dataset_fn=lambda *_: A) == [CASE_9]
    assert not list(tmp_path.iterdir())


def frozen_texts(*_):
    return [{"text": text} for text in ("10 11 12", "20 21", "30 31 32 33")]


def test_the_frozen_realized_cache_is_reused(tmp_path):
    tokenizer, cache = Counting(), shutil.copytree(FROZEN / "realized", tmp_path / "cache")
    assert realized(tokenizer, "A", cache, load_dataset_fn=frozen_texts) == [CASE_9]
    assert tokenizer.calls == 0


def test_the_frozen_state_resumes():
    frozen = json.loads((FROZEN / "state.json").read_text())
    data = [{"token_ids": list(range(one, one + 4))} for one in range(10, 60, 10)]
    batches = hf.create_train_batches(**training(TOKENIZER, data, shuffle_seed=1, fim_rate=0.5))
    batches.load_state_dict(frozen["state"])
    assert take(batches, 9) == frozen["next"]
