"""`mx.compile`, made safe for a user's code."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from unified_trainer.utils.signals import retry_after_signal


def start_computing(*trees: Any) -> None:
    """Call `mx.async_eval`, which builds the kernels that are missing and then returns.

    On a CPU, MLX runs g++ for them. A signal to the whole process group kills that too, so it is run again.
    """
    retry_after_signal(mx.async_eval, *trees)


def finish_computing(*trees: Any) -> None:
    """Compute arrays and wait for them. Work that is only started holds its memory while more is queued."""
    start_computing(*trees)
    mx.eval(*trees)


def compiled(
    function: Callable[..., Any],
    state: Sequence[Any] = (),
    inputs: Any = (),
    outputs: Any = (),
    shapeless: bool = False,
) -> Callable[..., Any]:
    """Compile a function that captures `state` and the random state, which dropout needs for new masks.

    An error while MLX traces would leave placeholders in all that is captured, so the weights would be lost.
    Here the trace ends as if nothing had happened, and the error is raised after it.
    """
    errors: list[BaseException] = []
    captured = [*state, mx.random.state]

    def build() -> Callable[..., Any]:
        def traced(*args: Any) -> Any:
            before = [snapshot(part) for part in state]
            try:
                return function(*args)
            except BaseException as error:
                errors.append(error)
                for part, was in zip(state, before, strict=True):
                    put_back(part, was)
                return mx.array(0)

        return mx.compile(traced, [captured, inputs], [captured, outputs], shapeless)

    current = build()

    def call(*args: Any) -> Any:
        nonlocal current
        result = current(*args)
        if errors:
            current = build()
            raise errors.pop()
        return result

    return call


def snapshot(tree: Any) -> Any:
    """Return plain containers of the same arrays."""
    if isinstance(tree, dict):
        return {key: snapshot(item) for key, item in tree.items()}
    return [snapshot(item) for item in tree] if isinstance(tree, list) else tree


def put_back(tree: Any, before: Any, choose: Callable[[mx.array, mx.array], mx.array] | None = None) -> None:
    """Restore a snapshot in place. With `choose`, an array that has changed becomes `choose(old, new)`."""
    for key, old in before.items() if isinstance(before, dict) else enumerate(before):
        if isinstance(old, dict | list):
            put_back(tree[key], old, choose)
        elif isinstance(old, mx.array) and tree[key] is not old:
            tree[key] = choose(old, tree[key]) if choose else old
