"""The stored format of `manifest.json`, which docs/checkpoints.md describes."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from unified_trainer.checkpoint.values import decode, encode
from unified_trainer.config.files import parse_config
from unified_trainer.config.schema import RunConfig, Storage
from unified_trainer.config.stored import with_rows_as_stored
from unified_trainer.data.order import ORDER_VERSION, Position
from unified_trainer.engine.update_rule import Counters
from unified_trainer.loop.best import Best
from unified_trainer.loop.plan import LoopState
from unified_trainer.utils.errors import InputError
from unified_trainer.utils.files import write_atomically

FORMAT_VERSION = 2
"""Version 2 added `identity` and `probe`."""
MANIFEST = "manifest.json"

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)*$")]
"""The name of a file that lies beside the manifest, or below."""


class DamagedCheckpoint(InputError):
    def __init__(self, folder: Path | str, reason: str) -> None:
        fix = "Restore it from a copy, or name another checkpoint."
        super().__init__(f"{folder} is damaged: {reason}. {fix}")
        self.reason = reason


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class FileRecord(_Record):
    size: int
    sha256: str


class Slice(_Record):
    """A box of a tensor, stored in a safetensors file under the tensor's name."""

    file: FileName
    start: tuple[int, ...]
    shape: tuple[int, ...]


class TensorRecord(_Record):
    shape: tuple[int, ...]
    dtype: str
    slices: tuple[Slice, ...]


Records = dict[str, dict[str, TensorRecord]]
"""The records of tensors, by group and name."""


class SourcePosition(_Record):
    identity: str = ""
    epoch: int
    row: int
    state: Any = None
    """The state of a plain iterable, as `values.encode` writes it."""

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.row, decode(self.state))


class DataPosition(_Record):
    order_version: int
    sources: dict[str, SourcePosition]
    next_batch_sha256: str

    @classmethod
    def at(
        cls,
        position: Position,
        identity: str = "",
        next_batch_sha256: str = "",
        of_sources: Mapping[str, tuple[str, Position]] = {},
    ) -> "DataPosition":
        """Return the record of a position. `train` is all the data, and `train/<name>` a source in it."""
        named = {"train": (identity, position)} | {f"train/{name}": at for name, at in of_sources.items()}
        sources = {}
        for name, (source_id, at) in named.items():
            state = encode(at.state, "the data's state")
            sources[name] = SourcePosition(identity=source_id, epoch=at.epoch, row=at.row, state=state)
        return cls(order_version=ORDER_VERSION, sources=sources, next_batch_sha256=next_batch_sha256)

    @property
    def position(self) -> Position:
        return self.sources["train"].position


class LoopRecord(_Record):
    loss_scale: float = 1.0
    loss_scale_streak: int = 0
    best: Best | None


class PlanRecord(_Record):
    """The step counts that followed from a run's config and its data."""

    last_step: int
    warmup_steps: int


class Parent(_Record):
    path: str
    step: int
    manifest_sha256: str


class Base(_Record):
    """The model on which an adapter was trained."""

    path: str
    """Its path, or its name on the Hub."""
    from_run: str | None = None
    """Its path relative to the run's folder, if it is a folder."""
    revision: str | None = None
    sha256: str | None = None
    """`SavedModel.fingerprint`. Only another tool's adapter lacks it."""
    brought_adapter: bool = False
    """True if `model.pretrained` was an adapter itself, from which `model.lora` followed."""


class FirstModel(_Record):
    """Where the model at step 0 came from: a saved one, or else the seed alone."""

    path: str | None
    revision: str | None
    seed: int


class Frozen(_Record):
    """The teacher or the reference of a run's objective."""

    sha256: str
    first: FirstModel | None = None
    """Null if the config names the model."""


class TrainerRecord(_Record):
    name: str
    prefers_best: bool = False
    state: Any
    """The trainer's own state, as `values.encode` writes it."""


class Stage(_Record):
    """The settings with which a run computed the steps from `first_step` on."""

    first_step: int
    settings: dict[str, str | int | float | None]

    @classmethod
    def of(cls, config: RunConfig, first_step: int) -> "Stage":
        """Return a stage with the fields that a continued run may change, and that change its numbers."""
        settings = {
            "backend": config.backend,
            "training.precision": config.training.precision,
            "training.loss_scale": config.training.loss_scale,
            "optimizer.schedule_steps": config.optimizer.schedule_steps,
        }
        return cls(first_step=first_step, settings=settings)


class RunIdentity(_Record):
    """The id that tells a run from all others, and the stages that tell its copies apart."""

    id: str
    began_in_format_1: bool = False
    """True if the run got its id later, so that its copies may have got others."""
    stages: tuple[Stage, ...]


class Probe(_Record):
    """The results of the model on a small input, which another backend checks before it goes on."""

    size: int
    """The rows of a user's data, or the tokens in a row for a built-in model."""
    position: SourcePosition | None = None
    """The position of the batch, if the user's data is ready batches."""
    inputs_sha256: str = ""
    losses: tuple[float, ...]
    """The loss of each row for a built-in model, and of each seed for a user's loss that is random."""
    gradients: dict[str, tuple[float, ...]] = {}
    """The norm and a few random projections of each gradient of a user's model."""
    half_precision: bool


class RunState(_Record):
    """The part of a run's state that is not a tensor."""

    step: int
    updates: int
    backend: str
    environment: dict[str, str]
    config: RunConfig | None = None
    """The run's config, which a checkpoint of a `Trainer` lacks."""
    identity: RunIdentity | None = None
    """The run's identity, which format 1 and a checkpoint of a `Trainer` lack."""
    plan: PlanRecord | None = None
    """Null for a `Trainer`, and in a checkpoint from before `warmup_ratio` and fractional epochs."""
    loop: LoopRecord
    data: DataPosition
    probe: Probe | None = None
    parent: Parent | None = None
    trainer: TrainerRecord | None = None
    base: Base | None = None
    """The base model, if the tensors are only an adapter's."""
    hub_name: str | None = None
    """The name of the model on the Hub that the weights descend from."""
    original_dtype: str = "fp32"
    """The dtype of the pretrained model's matrices, which an export returns to."""
    has_replies: bool = False
    """True if the model was trained on examples with replies."""
    system_prompt: str | None = None
    """The system message that all of its conversations started with."""
    frozen: Frozen | None = None

    @classmethod
    def at(cls, state: LoopState, counters: Counters, data: DataPosition, **fields: Any) -> "RunState":
        loop = LoopRecord(loss_scale=counters.loss_scale, loss_scale_streak=counters.streak, best=state.best)
        return cls(step=state.step, updates=counters.updates, loop=loop, data=data, **fields)

    def counters(self, initial: Counters, *, keeps_loss_scale: bool) -> Counters:
        """Return the counters with which a run goes on: the saved updates, and the saved or initial scale."""
        if keeps_loss_scale:
            return Counters(self.updates, self.loop.loss_scale, self.loop.loss_scale_streak)
        return initial._replace(updates=self.updates)

    @property
    def best_step(self) -> int | None:
        return self.loop.best.step if self.loop.best else None

    @property
    def prefers_best(self) -> bool:
        """Return whether the run's folder stands for its best checkpoint."""
        if self.config:
            return self.config.evaluation.load_best_model_at_end
        return self.trainer is not None and self.trainer.prefers_best


class Manifest(RunState):
    storage: Storage = "safetensors"
    tensors: Records
    files: dict[FileName, FileRecord]

    @property
    def began_in_format_1(self) -> bool:
        return self.identity is None or self.identity.began_in_format_1

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages of a config's run. A checkpoint in format 1 knows only the settings of its own step."""
        assert self.config is not None
        return self.identity.stages if self.identity else (Stage.of(self.config, self.step),)

    def is_proven_same_run(self, other: "Manifest") -> bool:
        return bool(self.identity and other.identity and self.identity.id == other.identity.id)

    def may_be_same_run(self, other: "Manifest") -> bool:
        """Return whether the ids agree, or say nothing because both runs began in format 1."""
        return self.is_proven_same_run(other) or (self.began_in_format_1 and other.began_in_format_1)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    body = {"format_version": FORMAT_VERSION, **manifest.model_dump(mode="json")}
    text = json.dumps({**body, "checksum": _checksum(body)}, indent=1, allow_nan=False)
    write_atomically(folder / MANIFEST, text + "\n")


def read_manifest(folder: Path) -> Manifest:
    try:
        content = (folder / MANIFEST).read_bytes()
    except FileNotFoundError:
        raise DamagedCheckpoint(folder, f"{MANIFEST} is missing") from None
    return parse_manifest(content, folder)


def parse_manifest(content: bytes, folder: Path | str) -> Manifest:
    """Check and parse the manifest of the checkpoint that messages are to call `folder`."""
    path = f"{folder}/{MANIFEST}"
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        raise DamagedCheckpoint(folder, f"{MANIFEST} is not valid JSON") from None
    version = body.get("format_version") if isinstance(body, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade unified-trainer."
        )
    if version is None or body.pop("checksum", None) != _checksum(body):
        raise DamagedCheckpoint(folder, f"{MANIFEST} does not match its checksum")
    del body["format_version"]
    # The file is as it was written, so what fails from here on is not damage.
    try:
        config = body.get("config") and parse_config(with_rows_as_stored(body["config"]), path)
        return Manifest.model_validate(body | {"config": config})
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path}: this release cannot read `{field}`. Upgrade unified-trainer.") from None


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
