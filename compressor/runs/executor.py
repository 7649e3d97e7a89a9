"""Trains rounds into a RUN directory, with checkpoints from which an interrupted run resumes."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from torch import Tensor, nn

from onnxpress.compressor.data.input_options import OutputKindOption
from onnxpress.compressor.runs.record import RECORD_FILE_NAME, Round, RunRecord
from onnxpress.compressor.runs.training_setup import FINGERPRINT_KEYS, TrainingSetup
from onnxpress.compressor.runs.trust import record_trust
from onnxpress.compressor.seeding import derive_seed, make_permutation
from onnxpress.compressor.tickets.magnitude_pruning import copy_state_dict
from onnxpress.compressor.tickets.module_edits import diff_structure
from onnxpress.compressor.training.distributed import DistributedContext
from onnxpress.compressor.training.trainer import Diverged, StepHook, Trainer
from onnxpress.runtime.metrics.confidence_intervals import estimate_paired_drop, estimate_percentage
from onnxpress.runtime.metrics.output_kinds import BINARY_KINDS, CLASS_KINDS, OutputKind
from onnxpress.runtime.progress import Progress, ignore_progress

_CHECKPOINT_SECONDS = 30  # The most work that a crash loses. Checkpoint times do not affect the result.
# The samples evaluated for the learning curve, relative to those trained on: this bounds its overhead.
_CURVE_SAMPLE_FRACTION, _MIN_CURVE_SAMPLES = 0.1, 250
_LOCK_FILE_NAME = ".lock"


@dataclass
class RoundSpec:
    """One round to train.

    Attributes:
        first_step: The schedule step that it starts from.
        shuffle_index: Rounds with the same index see the samples in the same order.
        masks: Saved with the weights.
        check_steps: The steps after which `should_stop` is called.
        get_search_state: Returns the pruner's state for a checkpoint. `restore_search_state` receives it with the step.
    """

    name: str
    kind: str
    model: nn.Module
    remaining: float = 1.0
    first_step: int = 0
    shuffle_index: int = 0
    masks: Mapping[str, Tensor] = field(default_factory=dict)
    before_step: StepHook | None = None
    after_step: StepHook | None = None
    check_steps: frozenset[int] = frozenset()
    should_stop: Callable[[int], bool] = lambda step: False
    get_search_state: Callable[[], Mapping[str, Tensor]] = dict
    restore_search_state: Callable[[Mapping[str, Tensor], int], None] = lambda search_state, step: None


@dataclass(frozen=True)
class RunExecutor:
    """Executes rounds of `setup` into `run`. Only rank 0 accesses the RUN directory."""

    setup: TrainingSetup
    run: RunRecord
    seed: int
    device: str
    distributed: DistributedContext
    progress: Progress

    def read_tensors(self, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return self.distributed.run_on_rank_zero(lambda: self.run.read_tensors(name))

    def train_round(self, spec: RoundSpec) -> None:
        """Train and record the round. If the run already has it, load its weights instead."""
        setup, run, steps = self.setup, self.run, self.setup.config.steps
        if completed := run.get_round(spec.name):
            spec.model.load_state_dict(self.read_tensors(f"{spec.name}/weights")[0])
            spec.restore_search_state(self.read_tensors(f"{spec.name}/search")[0], completed.last_step)
            return
        seed = derive_seed(self.seed, "round", spec.shuffle_index)
        trainer = Trainer(spec.model, setup.training, setup.task, setup.config, seed, self.device, self.distributed)
        step, seconds, curve = self._restore_checkpoint(spec, trainer)
        curve_steps = {round(steps * (i + 1) / setup.curve_points) for i in range(setup.curve_points)}
        curve_sample_count = max(
            int(_CURVE_SAMPLE_FRACTION * steps * setup.config.batch_size / len(curve_steps)), _MIN_CURVE_SAMPLES
        )
        curve_data = setup.evaluation.select(make_permutation(setup.evaluation.sample_count, 0)[:curve_sample_count])

        def report_progress(completed: int) -> None:
            self.progress(f"Training {spec.name} ({spec.remaining:.1%} of the weights)", completed, steps)

        start_time = checkpoint_time = time.perf_counter()
        for stop_step in sorted(stop_step for stop_step in curve_steps | spec.check_steps if step < stop_step <= steps):
            try:
                training_loss = trainer.run_steps(step, stop_step, spec.before_step, spec.after_step, report_progress)
            except Diverged as error:
                kept_note = f"; {run.path} keeps {run.final_round.name}" if run.final_round else ""
                raise Diverged(f"in {spec.name}, {error}{kept_note}; try a lower --lr or a longer --warmup") from error
            step = stop_step
            if step in curve_steps:
                loss, is_correct = trainer.evaluate(curve_data, in_float32=False)
                accuracy = None if is_correct is None else 100 * float(is_correct.float().mean())
                curve.append((step, training_loss, loss, accuracy))
            if step in spec.check_steps and spec.should_stop(step):
                break
            now = time.perf_counter()
            if self.distributed.is_rank_zero and now - checkpoint_time > _CHECKPOINT_SECONDS and step < steps:
                checkpoint_time = now
                self._write_checkpoint(spec, trainer, step, seconds + now - start_time, curve)
        self._record_round(spec, trainer, step, seconds + time.perf_counter() - start_time, curve)

    def _write_checkpoint(self, spec: RoundSpec, trainer: Trainer, step: int, seconds: float, curve: list[Any]) -> None:
        parts = {
            "model": copy_state_dict(spec.model),
            "optimizer": trainer.get_optimizer_state(),
            "extras": spec.get_search_state(),
        }
        tensors = {f"{part}/{name}": tensor for part, state in parts.items() for name, tensor in state.items()}
        self.run.write_tensors("checkpoint", tensors, round=spec.name, step=step, seconds=seconds, curve=curve)

    def _restore_checkpoint(self, spec: RoundSpec, trainer: Trainer) -> tuple[int, float, list[Any]]:
        tensors, notes = (
            self.read_tensors("checkpoint")
            if self.distributed.run_on_rank_zero(self.run.get_tensor_path("checkpoint").exists)
            else ({}, {})
        )
        if notes.get("round") != spec.name:
            return spec.first_step, 0.0, []

        def extract_part(name: str) -> dict[str, Tensor]:
            return {key.partition("/")[2]: x for key, x in tensors.items() if key.startswith(f"{name}/")}

        spec.model.load_state_dict(extract_part("model"))
        trainer.load_optimizer_state(extract_part("optimizer"))
        spec.restore_search_state(extract_part("extras"), notes["step"])
        return notes["step"], notes["seconds"], list(map(tuple, notes["curve"]))

    def _record_round(self, spec: RoundSpec, trainer: Trainer, step: int, seconds: float, curve: list[Any]) -> None:
        setup, run = self.setup, self.run
        loss, is_correct = trainer.evaluate(setup.evaluation)
        accuracy = drop = None
        if is_correct is not None:
            accuracy = estimate_percentage(is_correct.numpy())
            if dense := next((round_ for round_ in run.rounds if round_.kind in ("dense", "twin")), None):
                drop = estimate_paired_drop(
                    self.read_tensors(f"{dense.name}/answers")[0]["right"].numpy(), is_correct.numpy()
                )
        run.edits[spec.name] = [*setup.loaded.edits, *diff_structure(setup.model, spec.model)]
        run.rounds.append(
            Round(
                spec.name, spec.kind, spec.remaining, spec.first_step, step, seconds, loss, accuracy, drop, tuple(curve)
            )
        )
        if self.distributed.is_rank_zero:
            files = {"weights": copy_state_dict(spec.model), "masks": spec.masks, "search": spec.get_search_state()}
            for name, tensors in (files if is_correct is None else files | {"answers": {"right": is_correct}}).items():
                run.write_tensors(f"{spec.name}/{name}", tensors)
            run.save()
            run.get_tensor_path("checkpoint").unlink(missing_ok=True)


@contextlib.contextmanager
def open_executor(
    setup: TrainingSetup,
    path: Path,
    search_settings: Mapping[str, Any],
    version: str,
    seed: int,
    device: str,
    progress: Progress,
) -> Iterator[RunExecutor]:
    """Start a run in `path`, or resume the existing one if it has the same settings."""
    prepared = setup.prepared
    distributed = DistributedContext.from_environment(device)
    settings = {
        **search_settings,
        **asdict(setup.config),
        "curve_points": setup.curve_points,
        "seed": seed,
        **setup.fingerprint,
    }
    description = {
        "inputs": [
            (name, spec.dtype, tuple(x.shape[1:]))
            for name, spec, x in zip(prepared.keyword_names, prepared.specs, prepared.example_inputs, strict=True)
        ],
        "pixels": prepared.preprocessing and asdict(prepared.preprocessing),
        "classes": prepared.classes,
        "columns": prepared.dataset.columns,
        "tokenizer": prepared.tokenizer and asdict(prepared.tokenizer),
        "processor": prepared.processor and asdict(prepared.processor),
        "output": _get_output_kind_option(prepared.inferred_kinds.values()) or setup.loaded.output_kind,
    }
    model = dict(zip(("spec", "folder"), setup.loaded.origin, strict=True))
    run = RunRecord(path, version, model, description, json.loads(json.dumps(settings)))
    with contextlib.ExitStack() as exit_stack:
        if distributed.run_on_rank_zero(lambda: settings["data"]) != settings["data"]:
            raise ValueError(
                f"process {distributed.rank} has other data than process 0; give each the whole of the same data"
            )
        run = distributed.run_on_rank_zero(lambda: _lock_and_resume(run, exit_stack))
        record_trust(*setup.loaded.origin)
        yield RunExecutor(
            setup,
            run,
            seed,
            distributed.select_device(device),
            distributed,
            progress if distributed.is_rank_zero else ignore_progress,
        )
        run.finished = True
        distributed.run_on_rank_zero(run.save)


def _lock_and_resume(run: RunRecord, exit_stack: contextlib.ExitStack) -> RunRecord:
    path = run.path
    path.mkdir(parents=True, exist_ok=True)
    try:
        exit_stack.enter_context(filelock.FileLock(path / _LOCK_FILE_NAME).acquire(blocking=False))
    except filelock.Timeout as error:
        raise ValueError(f"another process is training in {path}") from error
    if (path / RECORD_FILE_NAME).exists() and (stored := RunRecord.open(path)).rounds + list(path.glob("checkpoint.*")):
        _check_same_settings(stored, run.settings)
        run, stored.model = stored, run.model if run.model["spec"] else stored.model
    for partial_file in path.rglob(".*.partial"):
        partial_file.unlink()
    run.save()
    return run


def _check_same_settings(stored: RunRecord, settings: Mapping[str, Any]) -> None:
    def is_same(name: str) -> bool:
        if name == "model_or_loss":  # These are computed floats, whose last digits depend on the CPU.
            return np.allclose(stored.settings.get(name, np.nan), settings[name], rtol=1e-4, equal_nan=True)
        return bool(stored.settings.get(name) == settings[name])

    if name := next(itertools.filterfalse(is_same, settings), None):
        values = "" if name in FINGERPRINT_KEYS else f": {stored.settings.get(name)} there, {settings[name]} here"
        raise FileExistsError(
            f"{stored.path} holds a run with other settings ({name}{values}); choose another directory"
        )


def check_run_directory(path: Path) -> None:
    """Raise if `path` holds anything but a run. Call it before any long work."""
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file; a run needs a directory")
    if path.is_dir() and not (path / RECORD_FILE_NAME).exists() and any(path.glob("[!.]*")):
        raise FileExistsError(f"{path} is not empty and holds no run; choose another directory")


def _get_output_kind_option(kinds: Collection[OutputKind]) -> OutputKindOption | None:
    """The value of `--output-kind` that gives a classifier's `kinds` again without labels."""
    if all(kind in BINARY_KINDS for kind in kinds):
        return "multi-label"
    return "scores" if any(kind in CLASS_KINDS for kind in kinds) else None
