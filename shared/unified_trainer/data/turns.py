"""How a chat template asks for a reply, and how the reply ends."""

import datetime
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unified_trainer.config.data import DataConfig
from unified_trainer.data.chat import Message, Render
from unified_trainer.data.tokenizer import Tokenizer
from unified_trainer.parts import load_part

_REPLY, _NEXT = "\ue000", "\ue001"


@dataclass(frozen=True)
class Turns:
    tokenizer: Tokenizer
    config: DataConfig

    @property
    def template(self) -> str | None:
        return self.config.chat_template or self.tokenizer.chat_template

    @cached_property
    def _render(self) -> Render:
        variables = self.tokenizer.special_tokens | self.config.chat_template_kwargs
        date = self.config.chat_date or datetime.date.today()
        return load_part("template", "hf", "A chat template").renderer(self.template, variables, date)

    def asking(self, prompt: str, system: str | None = None) -> list[int]:
        said = {"system": system, "user": prompt}
        messages = [{"role": role, "content": text} for role, text in said.items() if text is not None]
        text = self._render(messages, True).encode(errors="replace").decode()  # A shell can pass any bytes.
        return self.tokenizer.encode_texts([text])[0].tolist()

    @cached_property
    def end(self) -> int | str:
        """The first special token after a reply, or else the text there, which may be empty.

        If nothing closes a reply, what opens the next turn ends it.
        """
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        end = self._after_reply(turns)
        return self._after_reply([*turns, {"role": "user", "content": _NEXT}]) if end == "" else end

    def _after_reply(self, turns: list[Message]) -> int | str:
        _, found, after = self._render(turns, False).rpartition(_REPLY)
        after = after.partition(_NEXT)[0] * bool(found)
        ids = self.tokenizer.encode_texts([after])[0].tolist()
        return next((one for one in ids if not self.tokenizer.pieces[one]), after.strip())


def stop_ids(generation_config: str | None, *more: object) -> list[int]:
    """Those of a `generation_config.json`, and then those of `more` that are ids."""
    own: Any = json.loads(generation_config or "{}").get("eos_token_id")
    return list(
        dict.fromkeys(one for one in [*(own if isinstance(own, list) else [own]), *more] if type(one) is int)
    )


def with_stop_ids(generation_config: str | None, *more: object) -> str:
    settings, ids = json.loads(generation_config or "{}"), stop_ids(generation_config, *more)
    settings.pop("_from_model_config", None)  # With it, Transformers may prefer the ids of config.json.
    return json.dumps(settings | {"eos_token_id": ids[0] if len(ids) == 1 else ids or None}, indent=2)
