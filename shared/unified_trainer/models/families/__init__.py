"""The built-in model families, one in each file. To register another, add it to `ModelConfig`."""

from unified_trainer.models.families.gpt2 import GPT2Config
from unified_trainer.models.families.llama import LlamaConfig
from unified_trainer.models.families.rwkv7 import RWKV7Config
from unified_trainer.models.families.smollm3 import SmolLM3Config

ModelConfig = LlamaConfig | GPT2Config | RWKV7Config | SmolLM3Config
DEFAULT_TYPE = "llama"
