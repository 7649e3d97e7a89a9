"""Builds the datasets, task and training configuration of a run from the user's arguments."""

import copy
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.sources import DataSource
from onnxpress.compressor.data.torch_datasets import make_tensor_dataset
from onnxpress.compressor.graph.flat_model import copy_model, flatten_outputs
from onnxpress.compressor.models.loading import LoadedModel
from onnxpress.compressor.models.preparation import PreparedModel, prepare_model
from onnxpress.compressor.seeding import fork_seeded_rng, make_permutation
from onnxpress.compressor.training.options import TrainOptions, parse_step_count
from onnxpress.compressor.training.supervised_losses import make_training_task
from onnxpress.compressor.training.trainer import TrainingConfig, TrainingTask
from onnxpress.runtime.data.dataset import Batch, Dataset, split_indices
from onnxpress.runtime.progress import Progress

LossFunction = Callable[[Any, Tensor], Tensor]

FINGERPRINT_KEYS = ("starting_weights", "data", "eval", "model_or_loss")
MAX_CACHED_BYTES = 2e9  # A smaller dataset is cached in memory, which avoids decoding it in every epoch.
_PROBE_SAMPLE_COUNT = 256  # Read twice, to detect random transforms.
_MIN_SAMPLE_COUNT = 8  # A smaller dataset cannot be split and trained on.
_MAX_HELD_OUT = 5000  # Enough to measure accuracy to about one point.
_DEFAULT_EPOCHS = 10
_MIN_DEFAULT_STEPS = 1000  # A small dataset needs more epochs to converge.
_DEFAULT_CURVE_POINTS = 10
_DEFAULTS = {"optimizer": "adam", "schedule": "cosine", "warmup": "2%", "momentum": 0.9, "augment": "none"}
_OPTIMIZER_DEFAULTS = {"adam": {"lr": 2e-3, "weight_decay": 0.05}, "sgd": {"lr": 0.05, "weight_decay": 1e-4}}


@dataclass(frozen=True)
class TrainingSetup:
    """A private copy of a model, with its data, task and training configuration.

    Attributes:
        evaluation: Never trained on, and never used to select anything.
        fingerprint: Checksums that identify the model and data, for resuming.
    """

    loaded: LoadedModel
    prepared: PreparedModel
    model: nn.Module
    training: Dataset
    evaluation: Dataset
    task: TrainingTask
    config: TrainingConfig
    curve_points: int
    fingerprint: dict[str, Any]
    notes: tuple[str, ...]

    @property
    def steps_per_epoch(self) -> int:
        return self.training.sample_count // self.config.batch_size

    def run_example(self, model: nn.Module) -> Any:
        return self.task.forward(model, self.prepared.example_inputs)


def build_training_setup(
    loaded: LoadedModel,
    data: DataSource,
    eval_data: DataSource | None,
    schedule_length: tuple[float | None, int | None],
    options: TrainOptions,
    inputs: InputOptions,
    loss: LossFunction | None,
    seed: int,
    progress: Progress,
) -> TrainingSetup:
    """Bind the model, data and options. `schedule_length` is (epochs, steps), of which at most one is set."""
    prepared = prepare_model(loaded, data, inputs, None, seed, is_labelled=True)
    if prepared.dataset.is_per_call or (prepared.dataset.shapes and not prepared.tokenizer):
        raise ValueError("training needs samples of one shape, with the batch axis first; resize or pad them")
    if prepared.dataset.sample_count < _MIN_SAMPLE_COUNT:
        raise ValueError(
            f"the data has {prepared.dataset.sample_count} samples; training needs at least {_MIN_SAMPLE_COUNT}"
        )
    training, labels, data_checksum = _load_training_data(prepared.dataset, "the data", progress)
    notes, eval_checksum = prepared.notes, None
    if eval_data is None:
        order = make_permutation(training.sample_count, seed)
        held_out_count = min(max(training.sample_count // 10, 1), _MAX_HELD_OUT)
        evaluation, training = training.select(order[:held_out_count]), training.select(order[held_out_count:])
        notes += (f"with no --eval, {held_out_count:,} samples of --data were held out to measure on",)
    else:
        eval_dataset = prepared.open_dataset(eval_data, inputs)
        evaluation, eval_labels, eval_checksum = _load_training_data(eval_dataset, "--eval", progress)
        notes += eval_dataset.notes
        if eval_labels.shape[1:] != labels.shape[1:]:
            raise ValueError(
                f"labels have shape {tuple(labels.shape[1:])} in --data and {tuple(eval_labels.shape[1:])} in --eval"
            )
        labels = torch.cat([labels, eval_labels])

    model = copy_model(loaded.module).cpu().float().eval()
    with torch.enable_grad():
        task = make_training_task(
            prepared.model.call, prepared.model.call(model, prepared.example_inputs), labels, loss
        )
    resolved = _resolve_options(options, loaded.training_defaults)
    config = _make_training_config(resolved, *schedule_length, training.sample_count)
    if config.augment != "none" and prepared.example_inputs[0].ndim != 4:
        shape = tuple(prepared.example_inputs[0].shape[1:])
        raise ValueError(f"--augment needs images as (channels, height, width), but the model takes {shape}")
    if config.augment != "none" and labels.ndim > 2:
        raise ValueError("--augment would move the images but not their per-pixel labels; augment both in a Dataset")
    with fork_seeded_rng(seed):
        behaviour = _fingerprint_behaviour(model, task, training)
    fingerprint = dict(
        zip(
            FINGERPRINT_KEYS,
            (_compute_checksum(model.state_dict().values()), data_checksum, eval_checksum, behaviour),
            strict=True,
        )
    )
    curve_points = resolved.get("curve_points", _DEFAULT_CURVE_POINTS)
    return TrainingSetup(loaded, prepared, model, training, evaluation, task, config, curve_points, fingerprint, notes)


def _fingerprint_behaviour(model: nn.Module, task: TrainingTask, training_data: Dataset) -> list[float]:
    """The output norm and loss on a few samples, which distinguish different code with the same weights."""
    inputs, labels = training_data.read_head(_MIN_SAMPLE_COUNT)
    with torch.no_grad():
        output = task.forward(copy.deepcopy(model).train(), inputs)
        return [sum(float(y.double().norm()) for _, y in flatten_outputs(output)), float(task.loss(output, labels))]


def _resolve_options(options: TrainOptions, model_defaults: Mapping[str, Any]) -> dict[str, Any]:
    explicit = {name: value for name, value in asdict(options).items() if value is not None}
    resolved = {**_DEFAULTS, **model_defaults, **explicit}
    # A model's default rates apply to its default optimizer only.
    applicable = model_defaults if model_defaults.get("optimizer", "adam") == resolved["optimizer"] else {}
    return resolved | {
        name: explicit.get(name, applicable.get(name, x))
        for name, x in _OPTIMIZER_DEFAULTS[resolved["optimizer"]].items()
    }


def _make_training_config(
    resolved: dict[str, Any], epochs: float | None, steps: int | None, sample_count: int
) -> TrainingConfig:
    batch_size = min(resolved.get("batch_size", int(np.clip(sample_count // 16, 8, 128))), sample_count)
    steps_per_epoch = sample_count // batch_size
    if epochs:
        steps = max(round(epochs * steps_per_epoch), 1)
    steps = steps or resolved.get("steps") or max(_DEFAULT_EPOCHS * steps_per_epoch, _MIN_DEFAULT_STEPS)
    resolved = dict(
        resolved,
        steps=steps,
        batch_size=batch_size,
        warmup=parse_step_count("warmup", resolved["warmup"], steps, steps_per_epoch),
    )
    return TrainingConfig(
        **{field.name: resolved[field.name] for field in fields(TrainingConfig) if field.name in resolved}
    )


def _load_training_data(dataset: Dataset, name: str, progress: Progress) -> tuple[Dataset, Tensor, list[int]]:
    """The dataset as tensors, the labels that were read, and its sample count and checksum.

    It is cached in memory if it fits, unless it has random transforms or is text, which is padded per batch.
    """

    def read(indices: np.ndarray) -> Batch:
        batch = dataset.read(indices)
        if batch.labels is None:
            raise ValueError(
                f"{name} has no labels; give class directories, a `y` array, or a dataset of (input, label)"
            )

        labels = batch.labels.astype(np.float32 if batch.labels.dtype.kind == "f" else np.int64)
        return Batch(tuple(map(torch.tensor, batch.inputs)), torch.from_numpy(labels))

    probe_indices = torch.linspace(
        0, dataset.sample_count - 1, min(_PROBE_SAMPLE_COUNT, dataset.sample_count), dtype=torch.float64
    ).long()
    checksums = []
    for seed in (1, 0):
        with fork_seeded_rng(seed):
            inputs, labels = read(probe_indices.numpy())
        checksums.append(_compute_checksum([*inputs, labels]))
    sample_bytes = sum(x[0].nbytes for x in [*inputs, labels])
    if (
        checksums[0] != checksums[1]
        or dataset.lengths is not None
        or sample_bytes * dataset.sample_count > MAX_CACHED_BYTES
    ):
        return Dataset(dataset.sample_count, read), labels, [dataset.sample_count, checksums[1]]

    cached = [x.new_empty(dataset.sample_count, *x.shape[1:]) for x in [*inputs, labels]]
    for indices in split_indices(np.arange(dataset.sample_count), max(2**23 // sample_bytes, 1)):
        progress("Reading the data", int(indices[0]), dataset.sample_count)
        inputs, labels = read(indices)
        for destination, part in zip(cached, [*inputs, labels], strict=True):
            destination[indices] = part
    return (
        make_tensor_dataset(tuple(cached[:-1]), cached[-1]),
        cached[-1],
        [dataset.sample_count, _compute_checksum(cached)],
    )


def _compute_checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.contiguous().numpy().data, total)
    return total
