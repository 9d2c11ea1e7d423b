"""What this package offers the core. Importing this imports no framework."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # mypy holds each module to the protocol through which the core calls it.
    from unified_trainer.data.chats.formatter import TemplatePlugin
    from unified_trainer.data.corpus import ImagesPlugin
    from unified_trainer.data.readers.records import DatasetsPlugin
    from unified_trainer.data.tokenizing.loading import TokenizerPlugin
    from unified_trainer.evaluation.harness import HarnessPlugin
    from unified_trainer.model_io.consumer import ConsumersPlugin
    from unified_trainer.model_io.export import Exporter, GgufExporter
    from unified_trainer.model_io.loading import GgufModelsPlugin, HubModelsPlugin
    from unified_trainer_hf import export, images, tables, template, tokenizer
    from unified_trainer_hf.consumers import catalogue
    from unified_trainer_hf.gguf import model as gguf_model
    from unified_trainer_hf.gguf.export import write_gguf
    from unified_trainer_hf.harness import run as harness
    from unified_trainer_hf.models import adapter, loading, mlx_adapter

    _consumers: ConsumersPlugin = catalogue
    _harness: HarnessPlugin = harness
    _images: ImagesPlugin = images
    _datasets: DatasetsPlugin = tables
    _templates: TemplatePlugin = template
    _tokenizers: TokenizerPlugin = tokenizer
    _exporters: list[Exporter] = [export.write_folder, adapter.write_adapter, mlx_adapter.write_adapter]
    _models: HubModelsPlugin = loading
    _gguf_models: GgufModelsPlugin = gguf_model
    _gguf_exporter: GgufExporter = write_gguf
