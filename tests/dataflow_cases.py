"""What becomes of one batch, at epoch 2 and index 5. The core and each trainer are held to this table."""

from typing import Any, NamedTuple

from unified_trainer import DataflowError as ERR

XY = {"x": 1, "y": 2}


class Case(NamedTuple):
    kind: str
    batch: Any
    options: dict
    expected: Any
    setup: Any = None
    loss: str = "x, y"
    """The parameters that `bind="auto"` sees."""


def train(batch, expected, setup=None, loss="x, y", **options):
    return Case("train", batch, options, expected, setup, loss)


def validation(batch, expected, setup=None, **options):
    return Case("validation", batch, options, expected, setup)


def registered(flow):
    flow.register_collate("a", {"x": 0, "m": 3}).register_collate("b", {"y": 1, "x": 2})
    flow.register_dataflow("p", train={"collate": "xy", "limit": 1}, validation={"limit": 4})
    return flow.register_dataflow("q", train={"limit": 2}, extends="p")


CASES = {
    "no-options": train((1, 2), (1, 2)),
    "x": train([1, 2], {"x": [1, 2]}, collate="x"),
    "xy-of-a-pair": train((1, 2), XY, collate="xy"),
    "xy-of-a-mapping": train({**XY, "m": 3}, {**XY, "m": 3}, collate="xy"),
    "xy-of-three": train((1, 2, 3), ERR, collate="xy"),
    "indices": train((2, 0, 1), XY, collate={"x": -1, "y": 0}),
    "missing-index": train((1,), ERR, collate={"x": 3}),
    "key-paths": train({"p": {"v": [1, 2]}}, XY, bind={"x": ("p", "v", 0), "y": ["p", "v", 1]}),
    "empty-path": train(XY, ERR, collate={"x": ()}),
    "selector-with-context": train(7, {"x": 12}, collate={"x": lambda b, batch_index: b + batch_index}),
    "bases": train(
        (5, 6, 7, 8),
        {"x": 7, "m": 5, "y": 6},
        lambda f: f.register_collate("c", {"m": 0}, extends=["a", "b"]),
        collate="c",
    ),
    "bases-reversed": train(
        (5, 6, 7, 8),
        {"x": 5, "m": 8, "y": 6},
        lambda f: f.register_collate("c", {}, extends=["b", "a"]),
        collate="c",
    ),
    "cycle": train(1, ERR, lambda f: f.register_collate("c", "d").register_collate("d", "c"), collate="c"),
    "auto-of-a-list": train([1, 2], XY, collate="auto"),
    "auto-of-x-alone": train({"x": 1, "id": 9}, {"x": 1}, collate="auto"),
    "shared-schema": validation((0, 2, 1), XY, lambda f: f.batch_schema("b"), collate="auto"),
    "schema-per-split": validation(
        {"i": 1}, {"x": 1}, lambda f: f.batch_schema(train="a", validation={"x": "i"}), collate="auto"
    ),
    "only-auto-reads-the-schema": train((1, 2), XY, lambda f: f.batch_schema("a"), collate="xy"),
    "first-alias": train({"tokens": 9, "input": 1, "labels": 2}, XY, bind="auto"),
    "exact-key-first": train({"x": 1, "input": 9, "target": 2}, XY, bind=True),
    "bind-by-position": train((1, 2), {"u": 1, "v": 2}, loss="u, v", bind="auto"),
    "bind-keeps-a-default": train({"features": 1}, {"x": 1}, loss="x, mask=None", bind="auto"),
    "bind-lacks-a-part": train({"features": 1}, ERR, bind="auto"),
    "collate-wins": train((2, 1), XY, collate={"x": 1, "y": 0}, bind={"x": 0, "y": 1}),
    "validation-inherits": validation((1, 2), XY, collate="xy", train_transform=lambda b: 0),
    "validation-opts-out": validation((1, 2), (1, 2), collate="xy", validation_collate=None),
    "validation-binds": validation({"input": 1, "label": 2}, XY, collate="x", validation_bind="auto"),
    "transform-with-context": train(
        3, (6, "train"), collate="x", train_transform=lambda b, *, epoch, kind: (b["x"] * epoch, kind)
    ),
    "transform-keeps-a-default": train(3, 30, train_transform=lambda b, scale=10: b * scale),
    "transform-wants-too-much": train(3, ERR, train_transform=lambda b, foo: b),
    "transform-gives-none": train(3, ERR, train_transform=lambda b: None),
    "index-on-a-mapping": train({0: 1}, ERR, collate={"x": 0}),
    "negative-limit": train(3, ERR, limit=-1),
    "fractional-limit": train(3, ERR, limit=1.5),
    "true-as-limit": train(3, ERR, limit=True),
}
