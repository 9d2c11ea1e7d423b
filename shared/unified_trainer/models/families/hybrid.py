"""The base of families in which only some blocks have full attention."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator

from unified_trainer.models.families.llama import LlamaLikeConfig, check_block_numbers
from unified_trainer.models.hf_format import UnsupportedSetting
from unified_trainer.schema.types import NonNegativeInt

FULL = "full_attention"


class HybridConfig(LlamaLikeConfig):
    other_layer_type: ClassVar[str] = "sliding_attention"
    """Transformers' name for the blocks without full attention."""
    full_interval: ClassVar[int]
    interval_key: ClassVar[str | None] = None
    """The older key of `config.json` that sets `full_interval`."""

    full_layers: tuple[NonNegativeInt, ...] | None = None
    """The blocks with full attention, from 0. By default every second in gpt-oss, every fourth in Qwen3.5,
    and every sixth in Gemma. Gemma 4's last block always is one."""

    @model_validator(mode="after")
    def _check_full_layers(self) -> Self:
        check_block_numbers("full_layers", self.full_layers, self.layers)
        return self

    def is_full(self, index: int) -> bool:
        return (
            (index + 1) % self.full_interval == 0 if self.full_layers is None else index in self.full_layers
        )

    def layer_type(self, index: int) -> str:
        return FULL if self.is_full(index) else self.other_layer_type

    @classmethod
    def fields_from_hf(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        fields = super().fields_from_hf(settings)
        if "sliding_window" in cls.hf_formats[settings["model_type"]].keys and not settings.get(
            "sliding_window", 1
        ):
            raise UnsupportedSetting("sliding_window", settings["sliding_window"])
        if not isinstance(layers := fields.get("layers"), int):
            return fields  # The schema refuses it.
        if types := settings.get("layer_types"):
            if len(types) != layers or any(kind not in (FULL, cls.other_layer_type) for kind in types):
                raise UnsupportedSetting("layer_types", types)
            return fields | {"full_layers": [index for index, kind in enumerate(types) if kind == FULL]}
        interval = settings.get(cls.interval_key or "", cls.full_interval)
        if not (isinstance(interval, int) and interval > 0):
            raise UnsupportedSetting(str(cls.interval_key), interval)
        return fields | {"full_layers": list(range(interval - 1, layers, interval))}

    def to_hf(self) -> dict[str, Any]:
        """Add the interval where the blocks follow one, since mlx-lm reads only that."""
        types = [self.layer_type(index) for index in range(self.layers)]
        settings = super().to_hf() | {"layer_types": types}
        interval = types.index(FULL) + 1 if FULL in types else self.layers + 1
        is_regular = all((kind == FULL) == (number % interval == 0) for number, kind in enumerate(types, 1))
        return settings | {self.interval_key: interval} if self.interval_key and is_regular else settings
