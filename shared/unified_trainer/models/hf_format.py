"""How Transformers saves a family: the keys of its `config.json`, and the layout of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


class UnsupportedSetting(Exception):
    """A key of `config.json` with a value that the built-in model does not compute."""

    def __init__(self, key: str, value: Any) -> None:
        super().__init__(f"`{key}`: {value!r}")


@dataclass(frozen=True)
class Wrapper:
    """A model of images and text, which has the family as its `text_config`."""

    model_type: str
    body: str
    """The start of the text model's names in its files."""
    head: str = "lm_head."
    ignored: tuple[str, ...] = ()
    """Keys that the text model alone follows, but that Transformers' class for the whole does not."""
    is_needed: bool = False
    """mlx-lm knows the family only by this type, so a text model alone is exported under it too."""


@dataclass(frozen=True)
class HfFormat:
    class_name: str
    keys: Mapping[str, str]
    """Transformers' key for each of our fields."""
    defaults: Mapping[str, Any]
    """Transformers' defaults, where ours differ."""
    implemented: Mapping[str, tuple[Any, ...]]
    """Keys for which we have no field, each with the values that our model computes."""
    transposed: tuple[str, ...] = ()
    """The name endings of matrices that are stored as [in, out]."""
    published_without_head: bool = False
    """The published, tied models lack the body's name in their tensors' names, and mlx-lm reads no others."""
    experts: Literal["stacked", "transposed", "apart"] = "stacked"
    """How the experts' matrices are stored: as [experts, out, in], as [experts, in, out], or one by one."""
    wrapper: Wrapper | None = None
    older_keys: tuple[str, ...] = ()
    """Keys that Transformers 5 no longer writes, but that mlx-lm needs. An export fills them in."""

    def read_fields(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields that a `config.json` gives. Raises `UnsupportedSetting`."""
        values = {**self.defaults, **settings}
        for key, implemented in self.implemented.items():
            if key in values and values[key] not in implemented:
                raise UnsupportedSetting(key, values[key])
        return {field: values[key] for field, key in self.keys.items() if values.get(key) is not None}
