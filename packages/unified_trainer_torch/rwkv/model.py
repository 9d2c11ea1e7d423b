"""RWKV-7, with the official names."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from unified_trainer.engine.protocol import Array
from unified_trainer.model_io.loading import open_model
from unified_trainer.models import RWKV7Config
from unified_trainer.models.wkv7 import LayerState
from unified_trainer.utils.errors import InputError
from unified_trainer_torch.language_model import LanguageModel
from unified_trainer_torch.rwkv.fused import elementwise_for
from unified_trainer_torch.rwkv.operator import wkv7


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


class TimeMix(nn.Module):
    def __init__(self, config: RWKV7Config, layer: int) -> None:
        super().__init__()
        width, vector = config.width, partial(_parameter, 1, 1, config.width)

        def low_rank(rank: int) -> tuple[nn.Parameter, nn.Parameter]:
            return _parameter(width, rank), _parameter(rank, width)

        self.head_size = config.head_size
        self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g = (vector() for _ in range(6))
        self.receptance, self.key, self.value, self.output = (
            nn.Linear(width, width, False) for _ in range(4)
        )
        self.w0, (self.w1, self.w2) = vector(), low_rank(config.decay_low_rank)
        self.a0, (self.a1, self.a2) = vector(), low_rank(config.a_low_rank)
        if layer:
            self.v0, (self.v1, self.v2) = vector(), low_rank(config.v_low_rank)
        self.g1, self.g2 = low_rank(config.g_low_rank)
        self.k_k, self.k_a = vector(), vector()
        self.r_k = _parameter(width // config.head_size, config.head_size)
        self.ln_x = nn.GroupNorm(width // config.head_size, width, config.group_norm_eps)

    def forward(
        self, x: Tensor, first: Tensor | None, reset: Tensor | None, state: LayerState[Tensor]
    ) -> tuple[Tensor, Tensor]:
        ops, norm = elementwise_for(x, self.head_size), self.ln_x
        shares = (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        xr, xw, xk, xv, xa, xg = ops.mix(x, state.att_input, reset, *shares)
        r, key, v = self.receptance(xr), self.key(xk), self.value(xv)
        decay, rate = torch.tanh(xw @ self.w1) @ self.w2, xa @ self.a1 @ self.a2
        g = torch.sigmoid(xg @ self.g1) @ self.g2
        if first is None:
            first = v
        else:
            v = ops.values(v, first, xv @ self.v1 @ self.v2, self.v0)
        w, k, a, b = ops.keys(key, decay, rate, self.w0, self.a0, self.k_k, self.k_a)

        heads = ops.by_head
        inputs = heads(r), heads(w), heads(k), heads(v), heads(a), heads(b)
        y, state.matrix = wkv7(*inputs, state.matrix, reset=reset, clamped=True)
        state.att_input = x[:, -1:]
        return self.output(
            ops.readout(norm.eps, y.flatten(2), r, k, v, g, norm.weight, norm.bias, self.r_k)
        ), first


class ChannelMix(nn.Module):
    def __init__(self, config: RWKV7Config) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.x_k = _parameter(1, 1, config.width)
        self.key = nn.Linear(config.width, config.ffn_width, bias=False)
        self.value = nn.Linear(config.ffn_width, config.width, bias=False)

    def forward(self, x: Tensor, reset: Tensor | None, state: LayerState[Tensor]) -> Tensor:
        ops = elementwise_for(x, self.head_size)
        [xk] = ops.mix(x, state.ffn_input, reset, self.x_k)
        state.ffn_input = x[:, -1:]
        return self.value(ops.squared_relu(self.key(xk)))


class Block(nn.Module):
    def __init__(self, config: RWKV7Config, layer: int) -> None:
        super().__init__()
        if not layer:
            self.ln0 = nn.LayerNorm(config.width, config.norm_eps)
        self.ln1, self.att = nn.LayerNorm(config.width, config.norm_eps), TimeMix(config, layer)
        self.ln2, self.ffn = nn.LayerNorm(config.width, config.norm_eps), ChannelMix(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, first: Tensor | None, reset: Tensor | None, state: LayerState[Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        state = state or LayerState()
        mixed, first = self.att(self.ln1(x), first, reset, state)
        x = x + self.dropout(mixed)
        return x + self.dropout(self.ffn(self.ln2(x), reset, state)), first


class RWKV7(LanguageModel):
    """The official RWKV-7. Make one with `from_file`; `model(tokens)` then gives logits."""

    def __init__(self, config: RWKV7Config) -> None:
        super().__init__()
        self.emb = nn.Embedding(config.vocab_size, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.ln_out = nn.LayerNorm(config.width, config.norm_eps)
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], *, ema: bool = False) -> Self:
        """From a `.pth` or safetensors file, a run or a checkpoint: fp32, on the CPU, in eval mode."""
        saved = open_model(path, hub=False)
        if saved.config.type != "rwkv7":
            raise InputError(f"{saved.path} is {saved.config.type}. Name an RWKV-7 model.")
        return cls._with_weights(saved.config, dict(saved.weights(ema=ema)))

    @classmethod
    def _with_weights(cls, config: RWKV7Config, weights: Mapping[str, Array]) -> Self:
        with torch.device("meta"):
            model = cls(config)
        model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()}, assign=True)
        return model.eval()

    def new_cache(self) -> list[LayerState[Tensor]]:
        """A zero state. Each call that is given it goes on from it, and advances it in place."""
        return [LayerState() for _ in self.blocks]

    def forward(
        self, tokens: Tensor | Mapping[str, Tensor], cache: Sequence[LayerState[Tensor]] | None = None
    ) -> Tensor:
        """Logits after each of the [rows, tokens] ids.

        A mapping gives them as `input_ids`. Wherever its `segment_ids` change, the state starts from zero.
        """
        return super().forward(tokens if isinstance(tokens, Mapping) else {"input_ids": tokens}, cache)

    def states(
        self, batch: Mapping[str, Tensor], cache: Sequence[LayerState[Tensor]] | None = None
    ) -> Iterator[Tensor]:
        input_ids, segments, first = batch["input_ids"], batch.get("segment_ids"), None
        self._check(input_ids, segments)
        reset, start = None, cache[0] if cache else LayerState()
        if segments is not None:
            before = segments[:, :1] if start.segment is None else start.segment
            reset, start.segment = (segments.diff(prepend=before) != 0).contiguous(), segments[:, -1:]
        x = self.dropout(self.get_submodule("blocks.0.ln0")(self.emb(input_ids)))
        yield x
        for index, block in enumerate(self.blocks):
            x, first = self.run_block(block, x, first, reset, cache[index] if cache else None)
            yield x

    def ends(self) -> tuple[nn.Module, nn.Module]:
        return self.ln_out, self.head

    def _check(self, input_ids: Tensor, segments: Tensor | None) -> None:
        if input_ids.ndim != 2 or (segments is not None and segments.shape != input_ids.shape):
            raise ValueError(
                f"The ids are {list(input_ids.shape)}. Give them, and any segment ids, as [rows, tokens]."
            )
        device = input_ids.device.type
        computed_in = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        if torch.float16 in (self.head.weight.dtype, computed_in):
            raise ValueError("RWKV-7's projections can exceed the range of fp16. Use bf16 or fp32.")
