import itertools
import json
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataflow_cases import CASES, ERR, registered
from unified_trainer import Data, Dataflow
from unified_trainer.checkpoint.values import decode, encode
from unified_trainer.engine.layout import StoredForm, TensorLayout, TensorSpec

LOSSES = {"x, y": lambda x, y: 0, "u, v": lambda model, u, v: 0, "x, mask=None": lambda x, mask=None: 0}


@pytest.fixture
def flow():
    return registered(Dataflow())


@pytest.mark.parametrize("name", CASES)
def test_a_batch_is_prepared(flow, name):
    case = CASES[name]

    def prepare():
        where = {"kind": case.kind, "epoch": 2, "batch_index": 5}
        return flow.prepare(case.batch, loss_fn=LOSSES[case.loss], **where, **case.options)

    if case.setup:
        case.setup(flow)
    if case.expected is ERR:
        with pytest.raises(ERR):
            prepare()
    else:
        assert prepare() == case.expected


def test_profiles_merge_and_give_fresh_options(flow):
    assert flow.use_dataflow("q") == {"collate": "xy", "limit": 2, "validation_limit": 4}
    assert flow.use_dataflow("q", train={"limit": 7})["limit"] == 7
    assert flow.use_dataflow("q", train={"limit": 7}, limit=9)["limit"] == 9
    flow.register_dataflow("r", train={"collate": {"x": 0, "y": 1}}).register_dataflow(
        "s", {"collate": {"z": 2}}, extends=["q", "r"]
    )
    flow.use_dataflow("s")["collate"].clear()
    assert flow.use_dataflow("s") == {"collate": {"z": 2}, "limit": 2, "validation_limit": 4}


def test_a_profile_does_not_depend_on_its_registry(flow):
    options = flow.register_dataflow("named", train={"collate": "b"}).use_dataflow("named")
    assert Dataflow().prepare((0, 2, 1), **options) == {"x": 1, "y": 2}


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda f: f.use_dataflow("q", train={"shuffle": True}), "'shuffle'.*`collate`, `bind`, `transform`"),
        (lambda f: f.use_dataflow("z"), "`p`, `q`"),
        (lambda f: f.prepare(1, collate="z"), "`x`, `xy`, `auto`, `a`, `b`"),
        (lambda f: f.prepare(1, reduce="max"), "`mean`, `sum`, `last`"),
        (lambda f: f.register_collate("xy", {}), "built in"),
        (lambda f: f.register_collate("c", len).register_collate("d", {}, extends="c"), "merges mappings"),
        (lambda f: f.batch_schema("a", train="b"), "not both"),
        (
            lambda f: f.prepare({"p": {"u": 1}}, epoch=2, batch_index=5, collate={"x": ("p", "v")}),
            r"train batch 5 of epoch 2.*\('p', 'v'\).*keys `u`",
        ),
    ],
)
def test_an_error_says_what_was_available(flow, act, message):
    with pytest.raises(ERR, match=message):
        act(flow)


def test_a_users_exception_keeps_its_type_and_gains_the_position(flow):
    with pytest.raises(ZeroDivisionError) as caught:
        flow.prepare(1, kind="validation", epoch=3, validation_transform=lambda batch: batch / 0)
    assert caught.value.__notes__ == ["This happened in validation batch 0 of epoch 3."]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda b, **rest: sorted(rest), ["batch_index", "epoch", "kind", "trainer"]),
        (lambda epoch, b: (epoch, b), (2, 7)),
        (lambda other=0, *, batch: (other, batch), (0, 7)),
        (lambda *parts: parts, (7,)),
        (str, "7"),
    ],
)
def test_a_callable_gets_what_it_names(flow, function, expected):
    assert flow.prepare(7, epoch=2, train_transform=function) == expected


def test_bind_leaves_a_batch_to_a_loss_without_names_and_gives_a_lone_value_whole(flow):
    assert flow.prepare({"a": 1}, bind="auto", loss_fn=lambda *args, **kwargs: 0) == {"a": 1}
    assert flow.prepare("text", bind="auto", loss_fn=lambda u, v=0: 0) == {"u": "text"}
    assert flow.prepare({"input_ids": 1, "outputs": 2}, bind="auto", loss_fn=LOSSES["x, y"]) == {
        "x": 1,
        "y": 2,
    }


def test_the_schema_is_read_as_a_copy(flow):
    flow.batch_schema(train={"x": 0}).batch_schema()["train"].clear()
    assert flow.batch_schema() == {"train": {"x": 0}, "validation": None}
    assert flow.prepare((4,), kind="validation", collate="auto") == {"x": 4}


def test_a_pipeline_is_lazy_immutable_and_can_be_read_again():
    seen = []
    base = Data.from_(lambda: (seen.append(n) or n for n in range(10)))
    data = base.filter(lambda n: n % 2).map(lambda item, index: (item, {"at": index})).take(3).batch(2)
    assert not seen
    for _ in range(2):
        assert [(x.tolist(), rest["at"].tolist()) for x, rest in data] == [([1, 3], [0, 1]), ([5], [2])]
    assert max(seen) == 5
    assert list(base) == list(range(10))
    assert [batch.tolist() for batch in base.batch(4, drop_last=True)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert list(base.take(2).repeat(2)) == [0, 1, 0, 1]
    assert list(itertools.islice(base.take(2).repeat(), 5)) == [0, 1, 0, 1, 0]
    assert list(base.take(0).repeat()) == []


def test_a_shuffle_follows_from_the_seed_and_the_epoch():
    orders = [[list(Data.from_(range(30)).shuffle(7).epoch(epoch)) for epoch in range(2)] for _ in range(2)]
    assert orders[0] == orders[1]
    assert orders[0][0] != orders[0][1]
    assert sorted(orders[0][1]) == list(range(30))
    twice = list(Data.from_(range(30)).shuffle(7).repeat(2))
    assert twice[:30] != twice[30:]


def test_prefetch_works_on_a_thread_and_raises_in_order():
    items = iter(Data.from_([1, 0]).map(lambda n: (1 / n, threading.current_thread())).prefetch(2))
    assert next(items)[1] is not threading.current_thread()
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_a_pipeline_names_what_it_cannot_do():
    spent = Data.from_(iter([1]))
    assert list(spent) == [1]
    with pytest.raises(ERR, match="is spent"):
        list(spent)
    with pytest.raises(ERR, match=r"sample\[1\]\['x'\] is an array of shape \(1,\)"):
        list(Data.from_([{"x": [1, 2]}, {"x": [1]}]).batch(2))


_PLAIN = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner) | st.tuples(inner) | st.dictionaries(st.sampled_from(["$", "a", 1, (2,)]), inner)
    ),
    max_leaves=6,
)


@given(_PLAIN)
def test_plain_values_come_back_from_strict_json(value):
    assert decode(json.loads(json.dumps(encode(value, ""), allow_nan=False))) == value


@given(st.permutations(range(3)), st.booleans())
def test_a_layout_is_undone_exactly(axes, joined):
    own = {name: np.arange(24).reshape(2, 3, 4) + at for at, name in enumerate("ab")}
    forms = {
        name: StoredForm("w" if joined else name, tuple(axes), (2,), (6, 4), at)
        for at, name in enumerate("ab")
    }
    layout = TensorLayout(dict.fromkeys(own, TensorSpec((2, 3, 4), "int64")), forms)
    back = dict(part for name in layout.stored for part in layout.scatter(name, layout.gather(name, own.get)))
    assert {name: value.tolist() for name, value in back.items()} == {
        name: value.tolist() for name, value in own.items()
    }
