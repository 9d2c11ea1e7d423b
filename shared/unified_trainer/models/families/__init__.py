"""The built-in model families, one in each file. To register another, add it to `ModelConfig`."""

from unified_trainer.models.families.gemma3 import Gemma3Config
from unified_trainer.models.families.gemma4 import Gemma4Config
from unified_trainer.models.families.gpt2 import GPT2Config
from unified_trainer.models.families.gpt_oss import GptOssConfig
from unified_trainer.models.families.granite import GraniteConfig
from unified_trainer.models.families.llama import LlamaConfig
from unified_trainer.models.families.qwen3_5 import Qwen35Config, Qwen35MoeConfig
from unified_trainer.models.families.qwen3_moe import Qwen3MoeConfig
from unified_trainer.models.families.rwkv7 import RWKV7Config
from unified_trainer.models.families.smollm3 import SmolLM3Config

ModelConfig = (
    LlamaConfig
    | GPT2Config
    | RWKV7Config
    | SmolLM3Config
    | GraniteConfig
    | Gemma3Config
    | Gemma4Config
    | Qwen3MoeConfig
    | Qwen35Config
    | Qwen35MoeConfig
    | GptOssConfig
)
DEFAULT_TYPE = "llama"
