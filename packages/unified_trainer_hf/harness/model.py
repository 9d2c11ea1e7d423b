"""A model of any backend, as the harness calls it. It tokenizes and cuts as the harness's `HFLM` does."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from unified_trainer.engine.decoder import NewDecoder
from unified_trainer.generation.batching import Completion, Request
from unified_trainer.generation.likelihood import Continuation, Likelihood, likelihoods
from unified_trainer.generation.prompts import Prompter
from unified_trainer.generation.sampling import Sampler, sample_seed
from unified_trainer.utils.errors import InputError, quoted

log = logging.getLogger("unified_trainer.harness")

_Result = TypeVar("_Result")
Working = Callable[[], AbstractContextManager[Callable[[int, int], None]]]
"""Returns the context in which the model computes. That gives the function that shows the progress."""

_REPLY_GOES_ON = "\ue000"
"""Marks the place at which the model goes on with a reply that a task has begun."""


def generation_settings(given: Mapping[str, Any], context: int | None) -> tuple[Sampler, int, list[str]]:
    """Return the sampler, the most tokens and the stop strings of a task's `generation_kwargs`."""
    settings: dict[str, Any] = dict(normalize_gen_kwargs(dict(given)))
    stops, max_tokens = [stop for stop in settings.pop("until") if stop], settings.pop("max_gen_toks")
    sampler = Sampler(
        settings.pop("temperature", 0.0), settings.pop("top_k", None), settings.pop("top_p", 1.0)
    )
    del settings["do_sample"]  # The temperature says the same.
    if unknown := [name for name, value in settings.items() if (name, value) != ("num_beams", 1)]:
        raise InputError(
            f"`generation_kwargs` has {quoted(unknown)}, but only `until`, `max_gen_toks`, `do_sample`, "
            "`temperature`, `top_k` and `top_p` can be followed. Remove the others in a copy of the task."
        )
    if max_tokens < 1 or (context and max_tokens >= context):
        within = f", and fewer than the {context:,} tokens that the model sees" if context else ""
        raise InputError(
            f"`max_gen_toks` is {max_tokens:,}. In a copy of the task, give one or more{within}."
        )
    return sampler, max_tokens, stops


class HarnessModel(TemplateLM):
    def __init__(
        self, prompter: Prompter, new_decoder: NewDecoder, batch_size: int, working: Working
    ) -> None:
        super().__init__()
        self._prompter, self._new_decoder, self._batch_size = prompter, new_decoder, batch_size
        self._working = working
        self._tokens, self._context = prompter.tokenizer, prompter.context
        bos = self._tokens.id_of(self._tokens.special_tokens.get("bos_token", ""))
        self._prefix = self.eot_token_id if bos is None else bos
        self._prefix_text = self._tokens.decode([self._prefix])

    @property
    def eot_token_id(self) -> int:
        """The end of a document. The byte tokenizer has none, so a newline stands in."""
        end = self._tokens.end_of_document
        return self._tokens.encode_chat("\n")[-1] if end is None else end

    @property
    def prefix_token_id(self) -> int:
        """The token that is the whole prompt where a task gives none."""
        return self._prefix

    @property
    def tokenizer_name(self) -> str:
        return self._tokens.sha256

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix_text)
        tokens = [*(self._tokens.beginning if add_special_tokens else ()), *self._tokens.encode_chat(string)]
        if max(tokens, default=0) >= self._prompter.vocab_size:
            unknown = self._tokens.decode([max(tokens)])
            raise InputError(f"A prompt of the task has {unknown!r}, which the model lacks. Remove it.")
        return tokens

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        assert self._prompter.turns is not None
        if add_generation_prompt:
            return self._prompter.turns.plain_text(chat_history, True)
        *before, last = chat_history
        marked = [*before, last | {"content": f"{last['content']}{_REPLY_GOES_ON} "}]
        text, mark, rest = self._prompter.turns.plain_text(marked, False).rpartition(_REPLY_GOES_ON)
        if not mark:
            raise InputError("The chat template does not show the task's `gen_prefix`. Leave out `--chat`.")
        return text if rest.startswith(" ") else text.rstrip()  # A template may trim each message.

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **options: Any
    ) -> list[tuple[float, bool]]:
        for (_, text), _, tokens in requests:
            if not tokens or (self._context and len(tokens) > self._context):
                raise InputError(
                    f"The task asks for the probability of {text[:60]!r}, which has {len(tokens):,} tokens "
                    "of its own. It needs one or more, and must fit the model's context."
                )
        pairs = [(prompt or [self._prefix], tokens) for _, prompt, tokens in requests]
        return [(one.log_probability, one.is_greedy) for one in self._likelihoods(pairs)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = []
        for request in requests:
            tokens = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(tokens, self._prefix, self._context or max(1, len(tokens)), 1)
            texts.append(list(map(make_disjoint_window, windows)))
        results = iter(self._likelihoods([window for windows in texts for window in windows]))
        return [sum(next(results).log_probability for _ in windows) for windows in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        asked = [self._request(place, *request.args) for place, request in enumerate(requests)]

        def texts() -> Iterator[str]:
            for sampler, group in itertools.groupby(asked, lambda one: one[0]):
                batch = [request for _, request, _ in group]
                generator = self._prompter.generator(self._new_decoder, sampler, self._batch_size)
                yield from map(self._text, batch, generator.complete(batch))

        return self._collect(texts(), len(asked), sum(is_cut for _, _, is_cut in asked))

    def _request(self, place: int, prompt: str, settings: Mapping[str, Any]) -> tuple[Sampler, Request, bool]:
        """Return how a prompt is sampled, and whether it loses its start to make room for the answer."""
        sampler, max_tokens, stops = generation_settings(settings, self._context)
        tokens = self.tok_encode(prompt) or [self._prefix]
        kept = tokens[max_tokens - self._context :] if self._context else tokens
        request = Request(kept, max_tokens, self._prompter.ending(stops), sample_seed(0, place))
        return sampler, request, len(kept) < len(tokens)

    def _text(self, request: Request, completion: Completion) -> str:
        """Return an answer as the tokenizer decodes it, which may drop a space at its start."""
        ending, special = request.ending, self._tokens.special_ids
        text = self._tokens.decode(
            one for one in completion.tokens if one not in special and one not in ending.ids
        )
        return postprocess_generated_text(text, [*ending.strings, ending.end_of_turn], None)

    def _likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[Likelihood]:
        """Score the tokens after each prompt. One that is too long for the model loses its start."""
        context = self._context
        rows = [
            Continuation(prompt[len(tokens) - context - 1 :] if context else prompt, tokens)
            for prompt, tokens in pairs
        ]
        cut = sum(len(row.prompt) < len(prompt) for row, (prompt, _) in zip(rows, pairs, strict=True))
        return self._collect(likelihoods(self._new_decoder, rows, context, self._batch_size), len(rows), cut)

    def _collect(self, results: Iterable[_Result], total: int, cut: int) -> list[_Result]:
        collected: list[_Result] = []
        with self._working() as advance:
            if cut:
                message = "%d of %d prompts lose their start, since the model sees only %d tokens."
                log.warning(message, cut, total, self._context)
            for result in results:
                collected.append(result)
                advance(len(collected), total)
        return collected
