"""The prompts of `evaluation.samples`, which a model answers as `generate` would at temperature 0."""

from collections.abc import Iterator, Sequence

from unified_trainer.engine.decoder import NewDecoder
from unified_trainer.generation.batching import Completion, Request
from unified_trainer.generation.prompts import Prompter
from unified_trainer.generation.sampling import Sampler
from unified_trainer.utils.errors import prefix_errors


class Samples:
    """The prompts, encoded and checked, which needs no model."""

    def __init__(self, prompts: Sequence[str], prompter: Prompter, max_tokens: int) -> None:
        self.prompts, self._prompter = prompts, prompter
        self._requests = []
        for index, prompt in enumerate(prompts):
            with prefix_errors(field := f"`evaluation.samples.{index}`"):
                asked = prompter.of_text(prompt)
            prompter.warn_if_cut(asked, field)
            self._requests.append(Request(asked.tokens, max_tokens, prompter.ending()))
        self.longest = max(len(request.prompt) for request in self._requests) + max_tokens
        """The most tokens that a prompt can have with its answer."""

    def complete(
        self, new_decoder: NewDecoder, batch_size: int, rank: int, ranks: int
    ) -> Iterator[Completion]:
        """Yield the answer to every `ranks`-th prompt from `rank` on."""
        generator = self._prompter.generator(new_decoder, Sampler(), batch_size)
        return generator.complete(self._requests[rank::ranks])
