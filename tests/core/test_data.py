import codecs
import hashlib
import itertools
import json
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import FIXTURES
from unified_trainer import InputError
from unified_trainer.data.feed import ShuffledFeed
from unified_trainer.data.order import Position, shuffled_rows
from unified_trainer.data.packing.windows import Windows
from unified_trainer.data.text_store import open_text
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.models.parameter import Parameter
from unified_trainer.utils.prefetch import prefetch
from unified_trainer.utils.seeds import derive_seed

CLEAN = "Ça va?\nnaïve — “so”\n\nlast\n"


def feed(tokens, seq_len, batch_size, micro_batch_size=None):
    windows = Windows(np.arange(tokens, dtype=np.uint8), seq_len, "")
    return ShuffledFeed(windows, 0, batch_size, micro_batch_size or batch_size)


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1), st.integers(0, 10**6))
def test_an_epoch_is_a_permutation(rows, seed, epoch):
    assert sorted(shuffled_rows(np.arange(rows), rows, seed, epoch)) == list(range(rows))


def test_every_row_is_as_likely_at_every_place():
    counts = np.zeros((10, 10))
    for epoch in range(1000):
        counts[np.arange(10), shuffled_rows(np.arange(10), 10, 0, epoch)] += 1
    assert ((counts - 100) ** 2 / 100).sum() < 140  # Chi-square with 81 degrees of freedom: p < 1e-4


def test_the_order_the_seeds_and_the_initial_values_never_change():
    frozen = json.loads((FIXTURES / "v1" / "order.json").read_text())
    for case in frozen["orders"]:
        places = np.arange(len(case["first"]))
        assert shuffled_rows(places, case["rows"], case["seed"], case["epoch"]).tolist() == case["first"]
    assert derive_seed(42, "dropout", 1, 0, 0) == frozen["dropout_seed"]
    assert Parameter("w", (3,), std=1).initial_value(42).tolist() == pytest.approx(frozen["initial_values"])


@given(st.integers(2, 256), st.integers(1, 20), st.integers(1, 9), st.integers(1, 9))
def test_each_token_but_the_first_is_a_target_once_in_an_epoch(tokens, seq_len, batch_size, micro):
    source = feed(tokens, seq_len, batch_size, min(micro, batch_size))
    draws = list(itertools.islice(source.step_batches(Position()), source.steps_until(Position(), 1)))
    assert [draw.ends_epoch for draw in draws] == [False] * (len(draws) - 1) + [True]
    assert sum(draw.weight for draw in draws) == tokens - 1
    for batches in (
        [b for draw in draws for b in draw.micro_batches],
        list(source.windows.in_order(batch_size)),
    ):
        inputs, labels = (np.stack([batch[key] for batch in batches]) for key in ("input_ids", "labels"))
        assert sorted(labels[labels != -100]) == list(range(1, tokens))
        assert (inputs + 1 == labels)[labels != -100].all()


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 60), st.data())
def test_a_jump_lands_where_a_walk_does(rows, batch_size, steps, data):
    start = Position(3, data.draw(st.integers(0, rows - 1)))
    epoch, row = start.epoch, start.row
    for step in range(1, steps + 1):
        epoch, row = (epoch + 1, 0) if row + batch_size >= rows else (epoch, row + batch_size)
        assert row or start.steps_until(epoch, rows, batch_size) == step
    assert start.after(steps, rows, batch_size) == Position(epoch, row)


def test_a_later_epoch_resumes_with_the_same_rows():
    source = feed(41, 4, 2)  # 10 rows

    def row_ids(position, steps):
        draws = itertools.islice(source.step_batches(position), steps)
        return [(draw.micro_batches[0]["input_ids"][:, 0] // 4).tolist() for draw in draws]

    unbroken = row_ids(Position(), 15)
    assert row_ids(source.after(Position(), 7), 8) == unbroken[7:]
    assert unbroken[:5] != unbroken[5:10] != unbroken[10:]
    assert source.after(Position(), 10**15 + 2) == Position(2 * 10**14, 4)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (CLEAN.encode(), "utf-8"),
        (codecs.BOM_UTF8 + CLEAN.encode(), "utf-8"),
        (CLEAN.replace("\n", "\r\n").encode(), "utf-8"),
        (CLEAN.replace("\n", "\r").encode(), "utf-8"),
        (CLEAN.replace("\n", "\r\n").encode("utf-16"), "utf-8"),
        (codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"), "cp1252"),
        (CLEAN.encode("utf-32"), "utf-32"),
        (codecs.BOM_UTF32_BE + CLEAN.encode("utf-32-be"), "utf-32"),
        (codecs.BOM_UTF32_LE + CLEAN.encode("utf-32-le"), "utf-32-le"),
        (CLEAN.encode("utf-32-le"), "utf-32-le"),
        (CLEAN.encode("utf-16-le"), "utf-16-le"),
        (CLEAN.encode("cp1252"), "cp1252"),
    ],
)
@pytest.mark.parametrize("chunk", [1, 1 << 22])
def test_a_file_gives_the_same_tokens_however_it_is_saved(tmp_path, monkeypatch, content, encoding, chunk):
    monkeypatch.setattr("unified_trainer.utils.encoding._CHUNK_BYTES", chunk)
    (tmp_path / "a.txt").write_bytes(content)
    text = open_text(tmp_path / "a.txt", encoding, field="data.train")
    assert isinstance(text.tokens, np.memmap)
    assert text.tokens.tobytes() == CLEAN.encode()
    assert text.sha256 == hashlib.sha256(CLEAN.encode()).hexdigest()
    assert open_text(tmp_path / "a.txt", "raw", field="data.train").tokens.tobytes() == content


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\r\ntwo\r\ncaf\xe9 au lait", r"a.txt, line 3: not valid UTF-8.*data.encoding=cp1252"),
        ("a.txt", "no mark".encode("utf-16-le"), "UTF-16 without a mark"),
        ("a.txt", "\U0001f600\U0001f600".encode("utf-32"), "UTF-32.*data.encoding=utf-32"),
        ("a.txt", CLEAN.encode() + "é".encode()[:1], r"line 5: not valid UTF-8 \(unexpected end"),
        ("a.txt", codecs.BOM_UTF8, "is empty"),
        ("a.txt", b" \r\n\r\n", "is empty"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_text(tmp_path / name, "utf-8", field="data.train")


@pytest.mark.parametrize(("content", "encoding"), [(b"a\x80", "latin-1"), (b"a few\0 words", "utf-8")])
def test_no_character_is_reinterpreted(tmp_path, content, encoding):
    (path := tmp_path / "[a]*.TXT").write_bytes(content)
    assert open_text(path, encoding, field="data.train").tokens.tobytes() == content.decode(encoding).encode()


def test_validation_is_the_end_of_the_text(runs):
    data = open_data(
        runs.config("run", "data.validation_fraction=0.07")
    )  # In floats, 1000 x 0.07 is above 70.
    content = runs.text.read_bytes()
    assert (data.feed.windows.tokens.tobytes(), data.validation.windows.tokens.tobytes()) == (
        content[:930],
        content[930:],
    )


def test_batches_are_made_ahead_on_another_thread():
    third_is_made = threading.Event()

    def items():
        yield from [threading.current_thread(), None]
        third_is_made.set()
        yield 3
        raise KeyError("the fourth")

    ahead = prefetch(items())
    assert next(ahead) is not threading.current_thread()
    assert third_is_made.wait(60)
    assert [next(ahead), next(ahead)] == [None, 3]
    with pytest.raises(KeyError, match="the fourth"):
        next(ahead)
