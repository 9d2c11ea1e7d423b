"""Small GGUF files, written by the `gguf` package."""

import gguf
import numpy as np

from unified_trainer_hf.gguf.writer import write_metadata


def write_gguf(path, metadata=(), tensors=(), name="toy", **options):
    """A tensor is an array, or the bytes of its rows and their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_name(name)
    write_metadata(writer, dict(metadata))
    for key, tensor in dict(tensors).items():
        rows, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(key, rows, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_tiny_llama(path, metadata, width=32, **options):
    """The least that llama.cpp loads as a model: one layer of random weights, and this tokenizer."""
    shapes = {"token_embd": (len(metadata["tokenizer.ggml.tokens"]), width), "output_norm": (width,)}
    shapes |= {f"blk.0.{name}_norm": (width,) for name in ("attn", "ffn")}
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes |= {f"blk.0.{name}": (width, width) for name in matrices}
    sizes = {"embedding_length": width, "feed_forward_length": width, "block_count": 1}
    sizes |= {"context_length": 4096, "attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return write_gguf(
        path, {f"llama.{key}": size for key, size in sizes.items()} | metadata, tensors, **options
    )
