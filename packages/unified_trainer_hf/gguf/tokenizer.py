"""Converts a tokenizer between the files of Transformers and the `tokenizer.*` keys of a GGUF file."""

from unified_trainer_hf.gguf.tokenizer_reading import tokenizer_files
from unified_trainer_hf.gguf.tokenizer_writing import tokenizer_metadata, write_metadata

__all__ = ["tokenizer_files", "tokenizer_metadata", "write_metadata"]
