"""`train` and `ticket`: a model and labelled data in, a RUN directory out."""

import copy
import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from torch import nn

from onnxpress.compressor.data.input_options import InputOptions
from onnxpress.compressor.data.sources import DataSource
from onnxpress.compressor.devices import resolve_device
from onnxpress.compressor.runs import schedules
from onnxpress.compressor.runs.executor import RunExecutor, check_run_directory, open_executor
from onnxpress.compressor.runs.loading import ModelSource, open_model
from onnxpress.compressor.runs.training_setup import LossFunction, TrainingSetup, build_training_setup
from onnxpress.compressor.seeding import fork_seeded_rng
from onnxpress.compressor.tickets.magnitude_pruning import PruningConfig
from onnxpress.compressor.tickets.module_edits import apply_edits
from onnxpress.compressor.training.options import Control, Scope, TicketMethod, TrainOptions, parse_step_count
from onnxpress.reports import plots
from onnxpress.results import Training
from onnxpress.runtime.progress import Progress, ignore_progress
from onnxpress.runtime.validation import check_between, check_choice
from onnxpress.version import __version__

_DEFAULT_REWIND = "5%"


def train(
    model: ModelSource,
    output: str | Path,
    *,
    data: DataSource,
    eval_data: DataSource | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    options: TrainOptions | None = None,
    loss: LossFunction | None = None,
    weights: str | Path | None = None,
    source: nn.Module | str | None = None,
    trust_code: bool = False,
    inputs: InputOptions | None = None,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = ignore_progress,
) -> Training:
    """Train a copy of a model into a RUN directory. The same call resumes a run that was stopped.

    Args:
        model: A module, a spec or a RUN directory, as for `compress`.
        output: The RUN directory. One that holds a run with other settings is refused.
        eval_data: Data to report on. Without it, a part of `data` is held out.
        epochs, steps: The schedule's length; give at most one.
        loss: Takes what the model returns and the labels. By default it follows from the labels' form.

    Raises:
        Diverged: The loss became NaN or infinite.
        ValueError, OSError: The model, data or options cannot be used; the message says why.
    """
    start_time = time.perf_counter()
    device = resolve_device(device)
    setup = _load_training_setup(
        model,
        output,
        data,
        eval_data,
        epochs,
        steps,
        options,
        loss,
        weights,
        source,
        trust_code,
        inputs,
        seed,
        progress,
    )
    with open_executor(setup, Path(output), {"method": "train"}, __version__, seed, device, progress) as executor:
        schedules.run_dense_training(executor)
        return _finish_run(executor, [], start_time)


def ticket(
    model: ModelSource,
    output: str | Path,
    *,
    data: DataSource,
    eval_data: DataSource | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    method: TicketMethod = "imp",
    sparsity: float | None = None,
    rewind: str | int | None = None,
    scope: Scope | None = None,
    rate: float = 0.2,
    l1: float = 1e-4,
    controls: Sequence[Control] = (),
    control_every: int = 1,
    options: TrainOptions | None = None,
    loss: LossFunction | None = None,
    weights: str | Path | None = None,
    source: nn.Module | str | None = None,
    trust_code: bool = False,
    inputs: InputOptions | None = None,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = ignore_progress,
) -> Training:
    """Find a lottery ticket, and train it into a RUN directory. See `train` for the arguments that they share.

    Args:
        epochs, steps: The length of each round.
        method: `imp` prunes by magnitude over several rounds, and `one-shot` in one. `early-bird` removes whole
            channels part of the way through a single round.
        sparsity: The fraction of weights to remove (0.9 by default), or for `early-bird` of channels (0.5).
        rewind: Where each round starts: `0`, a span such as `500it`, `2ep` or `5%`, or `lr` for the trained
            weights with the schedule started again.
        scope: Whether weights compete across layers, or within each. For `early-bird`, `global` is the paper's rule.
        rate: The fraction of the remaining weights that a round of `imp` removes.
        l1: The coefficient of Early-Bird's L1 penalty on BatchNorm's scales.
        controls: Also train the same mask with new weights (`reinit`), a `random-mask`, or for `early-bird` the
            dense `twin`. The run still stands for the ticket.
        control_every: Train controls only every so many rounds, counting back from the last.
    """
    start_time = time.perf_counter()
    device = resolve_device(device)
    is_early_bird = method == "early-bird"
    controls = sorted(set(controls))
    check_choice("method", method, TicketMethod)
    check_choice("scope", scope or "global", Scope)
    for control in controls:
        check_choice("control", control, Control)
    for name, value, high in (("sparsity", sparsity, 1), ("rate", rate, 1), ("control_every", control_every, math.inf)):
        check_between(name, value, 0, high)
    check_between("l1", l1 or None, 0, math.inf)
    if is_early_bird and rewind is not None:
        raise ValueError("--rewind does not apply to early-bird, which trains on from where it prunes")
    if "twin" in controls and not is_early_bird:
        raise ValueError("--control twin goes with early-bird; in other methods, round-00 is the dense network")
    setup = _load_training_setup(
        model,
        output,
        data,
        eval_data,
        epochs,
        steps,
        options,
        loss,
        weights,
        source,
        trust_code,
        inputs,
        seed,
        progress,
    )
    search_settings: dict[str, object] = {"method": method, "controls": controls}
    if is_early_bird:
        sparsity = sparsity or 0.5
        search_settings |= {"sparsity": sparsity, "l1": l1} | ({"scope": scope} if scope == "global" else {})
        with open_executor(setup, Path(output), search_settings, __version__, seed, device, progress) as executor:
            notes = schedules.run_early_bird(executor, sparsity, l1, scope or "layer", controls)
            return _finish_run(executor, notes, start_time)

    defaults = setup.loaded.training_defaults
    rates = defaults.get("conv_rate", 1.0), defaults.get("output_rate", 1.0)
    config = PruningConfig(
        sparsity or 0.9, method == "one-shot", scope or defaults.get("scope", "global"), rate, *rates
    )
    step = _parse_rewind_step(defaults.get("rewind", _DEFAULT_REWIND) if rewind is None else rewind, setup)
    search_settings |= {**asdict(config), "rewind": "lr" if step is None else step, "control_every": control_every}
    with open_executor(setup, Path(output), search_settings, __version__, seed, device, progress) as executor:
        return _finish_run(
            executor, schedules.run_magnitude_pruning(executor, config, step, controls, control_every), start_time
        )


def _load_training_setup(
    model: ModelSource,
    output: str | Path,
    data: DataSource,
    eval_data: DataSource | None,
    epochs: float | None,
    steps: int | None,
    options: TrainOptions | None,
    loss: LossFunction | None,
    weights: str | Path | None,
    source: nn.Module | str | None,
    trust_code: bool,
    inputs: InputOptions | None,
    seed: int,
    progress: Progress,
) -> TrainingSetup:
    if epochs is not None and steps is not None:
        raise ValueError("give --epochs or --steps, not both")
    check_between("epochs", epochs, 0, math.inf)
    check_between("steps", steps, 0, math.inf)
    check_run_directory(Path(output))
    with fork_seeded_rng(seed):
        loaded = open_model(model, weights, source, trust_code, progress)
        options = options or TrainOptions()
        inputs = inputs or InputOptions()
        return build_training_setup(loaded, data, eval_data, (epochs, steps), options, inputs, loss, seed, progress)


def _parse_rewind_step(rewind: str | int, setup: TrainingSetup) -> int | None:
    if str(rewind).lower() == "lr":
        return None
    step = parse_step_count("rewind, if not lr,", rewind, setup.config.steps, setup.steps_per_epoch)
    if step >= setup.config.steps:
        raise ValueError(f"--rewind {rewind} is step {step:,}, which leaves nothing of {setup.config.steps:,} steps")
    return step


def _finish_run(executor: RunExecutor, notes: list[str], start_time: float) -> Training:
    setup, run = executor.setup, executor.run
    assert run.final_round
    executor.progress("Plotting", 0, 0)
    executor.distributed.run_on_rank_zero(lambda: plots.plot_run(run))
    model = copy.deepcopy(setup.model)
    apply_edits(model, run.edits[run.final_round.name][len(setup.loaded.edits) :])
    model.load_state_dict(executor.read_tensors(f"{run.final_round.name}/weights")[0])
    seconds = time.perf_counter() - start_time
    return Training(
        run.path,
        tuple(run.rounds),
        run.final_round,
        setup.evaluation.sample_count,
        (*setup.notes, *notes),
        seconds,
        model,
    )
