"""Checks that a continued run gets the data that it began with."""

from unified_trainer.checkpoint.manifest import Manifest
from unified_trainer.config.changes import BRANCH_ADVICE
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.order import ORDER_VERSION
from unified_trainer.data.readers.base import memory_origin
from unified_trainer.jobs.data.opening import RunData
from unified_trainer.utils.errors import InputError, in_words


def check_same_data(config: RunConfig, data: RunData, manifest: Manifest, where: object) -> None:
    """Refuse data other than what the checkpoint at `where` was trained on."""
    assert manifest.config is not None
    saved = manifest.data
    is_text = config.data.train is not None
    identity = saved.sources["train"].identity
    if identity != data.feed.identity:
        # A stored config without `drop` is from a release that read some records otherwise.
        if "drop" not in manifest.config.data.model_fields_set and (notes := +data.findings.notes):
            raise InputError(
                f"`data.train`: {config.data.paths('train')} does not give the examples that {where} was "
                "trained on. If the data has changed, name it as it was. If not, the earlier release that "
                "wrote the run lost content or trained the wrong part. Today the data is read so: "
                f"{in_words(notes)}. The run can still be evaluated and exported. To train on from it, "
                f"{BRANCH_ADVICE}."
            )
        if any(memory_origin(source.path) for source in config.data.sources("train")):
            raise InputError(
                f"`train_data` is not what {where} was trained on. Give the same records in the same order, "
                f"with the seed of any shuffle or split, and the same tokenizer, or {BRANCH_ADVICE}."
            )
        if is_text:
            raise InputError(
                f"`data.train`: the text of {config.data.paths('train')} is not what {where} was "
                f"trained on, which was in {manifest.config.data.paths('train')}. Name that text, with the "
                f"same tokenizer and weights, or {BRANCH_ADVICE}."
            )
        raise InputError(
            f"The data function gives {data.feed.identity}, but {where} was trained on "
            f"{identity}. Give it the same data, or {BRANCH_ADVICE}."
        )
    expected = (ORDER_VERSION, data.feed.next_batch_sha256(saved.position))
    if (saved.order_version, saved.next_batch_sha256) != expected:
        why = "the data function gives other values. Give it the same data"
        if is_text:
            why = "it was written with another data order. Continue with the release that wrote it"
        raise InputError(f"The next batch is not the one that {where} expects: {why}, or {BRANCH_ADVICE}.")
