"""Packing, the token store, mixtures and streams."""

import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from documents import config_of, draws, first_bytes, opened, stored, texts, write_jsonl
from support import FIXTURES, cli, flip_a_byte, snapshot
from unified_trainer import InputError
from unified_trainer.checkpoint.manifest import DataPosition
from unified_trainer.config.files import config_as_yaml
from unified_trainer.data.order import Position
from unified_trainer.data.packing.bins import collate_rows, pack_tightly
from unified_trainer.data.tokenizing.fim import Augmenter, Sentinels
from unified_trainer.jobs.data.describe import describe_data

PAIRS = {"prompt_field": "q", "response_field": "a"}


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def letters(path, start, count, length=9):
    """Each document is one letter, and with rows of 8 it fills one."""
    return str(texts(Path(path), *(chr(start + at) * length for at in range(count))))


def only_batch(data):
    [batch] = data.feed.windows.in_order(99)
    return {name: array.tolist() for name, array in batch.items()}


@given(st.integers(1, 60), st.data())
def test_packing_loses_nothing_and_overfills_no_row(capacity, data):
    lengths = data.draw(st.lists(st.integers(1, capacity)))
    rows = pack_tightly(lengths, capacity)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in row) <= capacity for row in rows)


def test_examples_of_two_or_three_to_a_row_leave_little_padding():
    lengths = np.random.RandomState(0).lognormal(5.33, 0.3, 600).astype(int).clip(max=512).tolist()
    assert 1 - sum(lengths) / 512 / len(pack_tightly(lengths, 512)) < 0.03


def test_neighbours_in_a_pack():
    path = texts(Path("a.jsonl"), "\5\6\7", "\10\11\12\13")
    assert only_batch(opened(path, seq_len=6)) == {
        "input_ids": [[8, 9, 10, 5, 6, 0]],
        "labels": [[9, 10, 11, 6, 7, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 0]],
        "segment_ids": [[1, 1, 1, 2, 2, 0]],
    }
    assert only_batch(opened(path, seq_len=6, isolate_documents=False))["labels"] == [[6, 7, 8, 9, 10, 11]]
    assert only_batch(opened(path, seq_len=3, packing=False)) == {
        "input_ids": [[8, 9, 10], [5, 6, 0]],
        "labels": [[9, 10, 11], [6, 7, -100]],
    }


@given(st.lists(st.integers(1, 15), min_size=2, max_size=6), st.integers(1, 9), st.booleans())
def test_each_token_of_a_document_but_its_first_is_a_target_once(tmp_path_factory, lengths, seq_len, packing):
    documents = np.split(np.arange(sum(lengths) + 2), np.cumsum(lengths))
    folder = tmp_path_factory.mktemp("ids")
    path = write_jsonl(folder / "a.jsonl", [{"token_ids": one.tolist()} for one in documents])
    batch = only_batch(data := opened(path, seq_len=seq_len, packing=packing, cache_dir=folder))
    inputs, labels = np.array(batch["input_ids"]), np.array(batch["labels"])
    assert sorted(labels[labels != -100]) == [token for one in documents for token in one[1:]]
    assert (inputs + 1 == labels)[labels != -100].all()
    rows = np.arange(len(windows := data.feed.windows))[::-1]
    one_by_one = collate_rows(windows.segments(rows), 99, seq_len, isolated=packing)
    np.testing.assert_equal(windows.batch(rows, 99), one_by_one)
    assert data.feed.windows.counts.targets == (labels != -100).sum()


def test_only_replies_train_and_what_does_not_fit_is_counted():
    pairs = [("ab", "cd"), ("p" * 20, "never"), ("p" * 15, "xyz"), ("no reply", "")]
    path = write_jsonl(Path("a.jsonl"), [{"Q": prompt, "a": reply} for prompt, reply in pairs])

    def facts(overlong):
        found = describe_data(config_of(path, seq_len=16, overlong=overlong, **PAIRS), samples=9)
        trained = [text for row in found.samples for runs in row for text, is_trained in runs if is_trained]
        return sorted(trained), *(
            found.facts[key] for key in ("documents", "tokens", "targets", "dropped_by_reason", "cut")
        )

    assert facts("drop") == (["cd"], 1, 4, 2, {"without a reply": 1, "longer than a row": 2}, {})
    assert facts("truncate") == (
        ["cd", "xy"],
        2,
        21,
        4,
        {"without a reply": 1, "with no reply within a row": 1},
        {"short": 1},
    )
    with pytest.raises(InputError, match=r"a.jsonl, line 2: an example has 25 tokens"):
        facts("error")
    with pytest.raises(
        InputError, match=r"nothing to learn from: dropped.*3 longer than a row.*`data.seq_len`"
    ):
        opened(path, seq_len=2, **PAIRS)


def test_fill_in_the_middle():
    sentinels, tokens = Sentinels((90,), (91,), (92,)), np.arange(10, 15)
    assert sentinels.arrange(tokens, 1, 3, spm=False).tolist() == [90, 10, 92, 13, 14, 91, 11, 12]
    assert sentinels.arrange(tokens, 1, 3, spm=True).tolist() == [90, 92, 13, 14, 91, 10, 11, 12]
    drawn = [Augmenter(0, 10, 0.25, sentinels, 0.5)(tokens, number).tolist() for number in range(2000)]
    assert [np.mean([one in ids for ids in drawn]) for one in (10, 90)] == pytest.approx(
        [0.25, 0.5], abs=0.04
    )


def test_the_end_is_held_out_in_whole_documents():
    data = opened(letters("a.jsonl", 65, 10), seq_len=8, validation_fraction=0.15)
    assert sorted(first_bytes(draws(data.feed, 8))) == list(range(65, 73))
    assert [batch["input_ids"][0, 0] for batch in data.validation.windows.in_order(1)] == [73, 74]


def test_the_store_follows_the_content_and_mends_itself(tmp_path):
    assert stored(texts(Path("a.jsonl"), "one", "two")) == ["one", "two"]
    before = snapshot(tmp_path / "cache")
    assert stored(Path("a.jsonl").rename("moved.jsonl")) == ["one", "two"]
    assert snapshot(tmp_path / "cache") == before
    assert {path.suffix for path in before} <= {".bin", ".json", ".lock"}
    next(tmp_path.glob("cache/*/tokens.bin")).write_bytes(b"on")
    assert stored("moved.jsonl") == ["one", "two"]
    assert stored(texts(Path("moved.jsonl"), "ten", "two")) == ["ten", "two"]


def test_two_processes_race_for_a_store_and_one_tokenizes():
    path = texts(Path("a.jsonl"), *(f"number {at}" for at in range(30_000)))
    Path("run.yaml").write_text(config_as_yaml(config_of(path)))
    with ThreadPoolExecutor() as pool:
        done = list(pool.map(lambda _: cli("data", "run.yaml", "--json"), range(2)))
    assert [json.loads(one.stdout)["documents"] for one in done] == [30_000] * 2
    assert sum("Tokenizing" in one.stderr for one in done) == 1


def test_held_out_examples_that_are_too_long_point_to_the_rows_length():
    path = write_jsonl(Path("a.jsonl"), [{"q": "?", "a": "a" * length} for length in (3, 4, 5, 30)])
    with pytest.raises(InputError, match=r"no example that fits a row .* Raise it, or `data\.seq_len`"):
        describe_data(config_of(path, seq_len=16, validation_fraction=0.25, **PAIRS))


def test_the_training_and_the_held_out_part_have_their_own_lengths():
    def extremes(path, **fields):
        facts = describe_data(config_of(path, seq_len=16, validation_fraction=0.25, **fields)).facts
        found = [part["sources"][0]["lengths"] for part in (facts, facts["validation"])]
        return [(lengths["min"], lengths["max"]) for lengths in found]

    path = write_jsonl(Path("a.jsonl"), [{"q": "?", "a": "a" * length} for length in (3, 4, 5, 9)])
    assert extremes(path, **PAIRS) == [(4, 6), (10, 10)]
    Path("a.txt").write_text("a" * 400)
    assert extremes("a.txt") == [(300, 300), (100, 100)]


def test_the_command_shows_rows_as_text_that_a_terminal_does_not_obey():
    path = write_jsonl(Path("a.jsonl"), [{"q": "\x1b[2J?", "a": "yes\n"}, {"q": "?", "a": ""}])
    Path("run.yaml").write_text(config_as_yaml(config_of(path, seq_len=16, **PAIRS)))
    output = cli("data", "run.yaml").stdout
    for expected in (
        "dropped    1 (1 without a reply)",
        "padding    50.0%",
        "median 9",
        r"\x1b[2J?[[yes\n]]",
    ):
        assert expected in output


def test_a_portable_store_is_the_same_data_without_the_files():
    sources = [
        {"path": letters(f"{name}.jsonl", start, 5), "name": name, "weight": start}
        for name, start in (("up", 65), ("low", 97))
    ]
    Path("held.txt").write_text("a text of its own")
    before = opened(sources, validation="held.txt")
    describe_data(config_of(sources, validation="held.txt"), Path("store"))
    shutil.rmtree("cache")
    for name in ("up.jsonl", "low.jsonl", "held.txt"):
        Path(name).unlink()
    after = opened("store", validation="store")
    assert (after.feed.identity, after.validation.identity) == (
        before.feed.identity,
        before.validation.identity,
    )
    with pytest.raises(InputError, match="never overwrites"):
        describe_data(config_of("store"), Path("store"))
    with pytest.raises(InputError, match="made with another `content_field`"):
        opened("store", content_field="body")
    flip_a_byte(Path("store/train-1/tokens.bin"))
    with pytest.raises(InputError, match=r"train-1/tokens.bin is missing or damaged"):
        opened("store")


def test_a_portable_store_brings_its_fields_and_a_stream_counts_every_buffer():
    path = write_jsonl(Path("a.jsonl"), [{"q": "p" * size, "a": "r"} for size in (99, 99, 1, 1)])
    describe_data(config_of(path, overlong="drop", **PAIRS), Path("store"))
    assert config_of("store").data.prompt_field == "q"
    stream = {"path": path, "streaming": True, "buffer_size": 2}
    assert describe_data(config_of(stream, overlong="drop", **PAIRS)).facts["dropped"] == 2


def test_a_frozen_store_gives_the_rows_that_it_always_has():
    feed = opened(FIXTURES / "store-v1", seq_len=12, batch_size=2).feed
    rows = [
        [bytes(row[row > 0].tolist()).decode() for row in draw.micro_batches[0]["labels"]]
        for draw in draws(feed, 4)
    ]
    assert rows == json.loads((FIXTURES / "store-v1.json").read_text())


def test_a_weight_is_a_share_of_tokens_and_a_spent_source_reshuffles():
    full, half = letters("full.jsonl", 65, 6), letters("half.jsonl", 97, 20, length=5)
    feed = opened(
        [{"path": full, "weight": 3}, {"path": half, "weight": 1}], seq_len=8, packing=False, batch_size=5
    ).feed
    some = draws(feed, 20)
    labels = np.concatenate([draw.micro_batches[0]["labels"].ravel() for draw in some])
    assert ((labels >= 97).sum(), ((labels > 0) & (labels < 97)).sum()) == (160, 480)
    rounds = np.reshape([byte for byte in first_bytes(some) if byte < 97], (10, 6))
    assert (np.sort(rounds) == np.arange(65, 71)).all()
    assert len(set(map(tuple, rounds))) > 5
    assert first_bytes(draws(feed, 3, feed.after(Position(), 17))) == first_bytes(some[17:])
    assert len(first_bytes(draws(feed, 1, feed.after(Position(), 10**12)))) == 5
    with pytest.raises(InputError, match=r"Set `training.max_steps`"):
        feed.steps_until(Position(), 1)


def test_sources_without_weights_are_one_and_a_new_mixture_goes_on_in_each():
    upper, lower = letters("a.jsonl", 65, 8), letters("b.jsonl", 97, 4)
    assert sorted(first_bytes(draws(opened([upper, lower], seq_len=8).feed, 12))) == [
        *range(65, 73),
        *range(97, 101),
    ]
    alone = opened(upper, seq_len=8).feed
    mixed = opened([{"path": path, "weight": 1} for path in (lower, upper)], seq_len=8).feed
    start = mixed.branch_position({alone.identity: Position(0, 3)})
    assert [byte for byte in first_bytes(draws(mixed, 10, start)) if byte < 97] == first_bytes(
        draws(alone, 8)
    )[3:]
    assert alone.branch_position(dict(mixed.source_positions(mixed.after(start, 4)).values())) == Position(
        0, 5
    )


@pytest.mark.parametrize("stop", [3, 8, 12, 13])
def test_a_stream_resumes_within_its_shuffle_buffer(stop):
    source = {"path": letters("a.jsonl", 65, 12), "streaming": True, "buffer_size": 8}
    whole = draws(opened(source, seq_len=8).feed, 24)
    order = first_bytes(whole)
    assert Counter(order[:12]) == Counter(order[12:]) == Counter(range(65, 77))
    assert sorted(order[:12]) != order[:12] != order[12:]
    saved = DataPosition.model_validate_json(DataPosition.at(whole[stop - 1].position).model_dump_json())
    assert first_bytes(draws(opened(source, seq_len=8).feed, 24 - stop, saved.position)) == order[stop:]


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        ({"path": "a.jsonl", "wieght": 1}, {}, "`data.train.wieght` is not a setting.*`weight`"),
        (["a.jsonl", {"path": "a.jsonl", "weight": 0}], {}, "`data.train.1.weight` is 0"),
        (["a.jsonl", {"path": "a.jsonl", "weight": 1}], {}, "each source needs a `weight`"),
        ({"path": "a.jsonl", "split": "test"}, {}, "`split` and `revision` are for a data set"),
        ({"path": "empty.jsonl", "streaming": True}, {}, "nothing to train on"),
        ("a.jsonl", {"prompt_field": "q"}, "no effect without `data.response_field`"),
        ("a.jsonl", {"fim_rate": 0.5}, "`<fim_prefix>`, `<fim_middle>`, `<fim_suffix>`"),
        ("a.jsonl", {"bos_rate": 0.5}, "adds no BOS"),
        ("a.txt", PAIRS, "`data.prompt_field` is for records"),
        ("a.jsonl", {"chat_template": "gone.jinja"}, "`data.chat_template` is 'gone.jinja'"),
    ],
)
def test_what_would_have_no_effect_is_refused_by_name(train, settings, message):
    letters("a.jsonl", 65, 2)
    texts(Path("empty.jsonl"), "")
    Path("a.txt").write_text("word " * 30)
    with pytest.raises(InputError, match=message):
        opened(train, **settings)
