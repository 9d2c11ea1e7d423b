"""llama.cpp's logits for any ids, whatever tokenizer a file has."""

import shutil
import struct

from gguf import GGUFValueType, TokenType

from unified_trainer_hf.consumers.llama_cpp import temporary_folder, text_logits
from unified_trainer_hf.gguf.container import GgufFile


def llama_cpp_logits(model, ids, adapter=None):
    """Return the logits [tokens, vocabulary] after each id.

    The programs take only text, so this reads a temporary copy of the model, whose tokens are numerals.
    """
    ids = [int(token) for token in ids]
    with temporary_folder() as folder:
        _copy_with_numerals(model, copy := folder / "model.gguf", set(ids))
        seen, scores = text_logits(copy, "".join(map(_numeral, ids)), adapter)
    assert seen == ids
    return scores


def _copy_with_numerals(model, copy, ids):
    """Copy a model with another vocabulary. The old one stays under other keys, so no tensor moves."""
    file = GgufFile.open(model)
    size = len(file.metadata["tokenizer.ggml.tokens"])
    kinds = [TokenType.USER_DEFINED if token in ids else TokenType.NORMAL for token in range(size)]
    numerals = b"".join(_text(_numeral(token)) for token in range(size))
    values = {
        "model": (GGUFValueType.STRING, _text("llama")),
        "add_bos_token": (GGUFValueType.BOOL, b"\0"),
        "tokens": (GGUFValueType.ARRAY, struct.pack("<IQ", GGUFValueType.STRING, size) + numerals),
        "token_type": (GGUFValueType.ARRAY, struct.pack(f"<IQ{size}i", GGUFValueType.INT32, size, *kinds)),
    }
    entries = b"".join(
        _text(f"tokenizer.ggml.{key}") + struct.pack("<I", kind) + value
        for key, (kind, value) in values.items()
    )
    entries += _text("padding") + struct.pack("<I", GGUFValueType.STRING)
    entries += _text(" " * (-(len(entries) + 8) % file.metadata.get("general.alignment", 32)))
    with model.open("rb") as source, copy.open("wb") as target:
        header = source.read(min(tensor.start for tensor in file.tensors.values()))
        count = struct.pack("<Q", struct.unpack_from("<Q", header, 16)[0] + len(values) + 1)
        old = header[24:].replace(b"tokenizer.ggml.", b"tokenizer.none.")
        target.write(header[:16] + count + entries + old)
        shutil.copyfileobj(source, target)


def _numeral(token):
    return f"[{token}]"


def _text(text):
    return struct.pack("<Q", len(text)) + text.encode("ascii")
