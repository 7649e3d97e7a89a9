"""Opens a MODEL argument, including RUN directories."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from onnxpress.compressor.graph.flat_model import copy_model
from onnxpress.compressor.models.checkpoints import load_weights
from onnxpress.compressor.models.loading import LoadedModel, build_model, load_model, resolve_spec
from onnxpress.compressor.runs.record import find_round
from onnxpress.compressor.runs.trust import check_trust
from onnxpress.compressor.tickets.module_edits import apply_edits
from onnxpress.runtime.data.preprocessing import Preprocessing
from onnxpress.runtime.metadata import Processor, Tokenizer
from onnxpress.runtime.progress import Progress, ignore_progress

ModelSource = nn.Module | str | Path


def load(run: str | Path, *, source: nn.Module | str | None = None, trust_code: bool = False) -> nn.Module:
    """The trained model of a RUN directory, or of one of its rounds, in eval mode. This imports the run's MODEL.

    Args:
        source: The MODEL that the run began with, if its file has moved or it was given as a module.
        trust_code: Import the code that the run names, although you have not trained it on this machine.
    """
    return _load_run(Path(run), source, trust_code, ignore_progress).module.eval()


def open_model(
    model: ModelSource, weights: str | Path | None, source: nn.Module | str | None, trust_code: bool, progress: Progress
) -> LoadedModel:
    progress("Loading the model", 0, 0)
    if not isinstance(model, nn.Module) and Path(model).is_file() and Path(model).suffix.lower() == ".onnx":
        raise ValueError(f"{model} cannot be trained or analyzed; only compress, sweep and export take an .onnx file")
    if isinstance(model, nn.Module) or not Path(model).is_dir():
        if source is not None:
            raise ValueError("--source goes with a RUN directory, and MODEL is not one")
        return load_model(model if isinstance(model, nn.Module) else str(model), weights)
    loaded = _load_run(Path(model), source, trust_code, progress)
    return replace(loaded, masks={}, notes=loaded.notes + load_weights(loaded.module, weights)) if weights else loaded


def _load_run(path: Path, source: nn.Module | str | None, trust_code: bool, progress: Progress) -> LoadedModel:
    run, round_ = find_round(path)
    notes = [] if run.finished else [f"{run.path.name} is unfinished; this is its {round_.name}"]
    try:
        spec, directory = resolve_spec(source) if isinstance(source, str) else (run.model["spec"], run.model["folder"])
        description = run.subject
        preprocessing = description["pixels"] and vars(Preprocessing.from_record(description["pixels"]))
        inputs = tuple((name, dtype, tuple(shape)) for name, dtype, shape in description["inputs"])
        classes = description["classes"] and tuple(description["classes"])
        output_kind = description["output"]
        tokenizer = description.get("tokenizer") and Tokenizer(**description["tokenizer"])
        processor = description.get("processor") and Processor(**description["processor"])
        columns = tuple(description.get("columns") or ()) or None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the record in {run.path} is damaged: {error!r}") from error

    if isinstance(source, nn.Module):
        module = copy_model(source)
    elif spec is None:
        raise ValueError(f"{run.path} was trained from a module in Python; name its code with --source file.py:name")
    else:
        if source is None and not trust_code:
            check_trust(run.path, spec, directory)
        progress(f"Importing {spec}", 0, 0)
        notes.append(f"{run.path.name} holds no code, so {spec} was imported")
        try:
            module = copy_model(build_model(spec, pretrained=False, directory=Path(directory) if directory else None))
        except (ValueError, FileNotFoundError) as error:
            raise ValueError(f"{error}; if the model's code has moved, name it with --source file.py:name") from error
    module.float()
    apply_edits(module, run.edits[round_.name])
    load_weights(module, run.get_tensor_path(f"{round_.name}/weights"))
    masks, _ = run.read_tensors(f"{round_.name}/masks")
    loaded = LoadedModel(
        module,
        inputs,
        preprocessing,
        classes,
        output_kind,
        tuple(notes),
        (spec, directory),
        tuple(run.edits[round_.name]),
        masks,
    )
    return replace(loaded, tokenizer=tokenizer, processor=processor, columns=columns)
