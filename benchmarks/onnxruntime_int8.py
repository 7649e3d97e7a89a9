"""The peers: torch's stock export, and onnxruntime's own static and dynamic int8."""

import time
from pathlib import Path

import numpy as np
import torch
from onnxruntime.transformers import optimizer

from onnxpress.exporters.baseline import list_int8_recipes, quantize_dynamic, quantize_static
from onnxpress.inputs.session_data import open_data_for_session
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.messages import summarize_error


def export_with_torch(model: torch.nn.Module, shape: tuple[int, ...], path: Path) -> None:
    batch = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(
        model.eval(), (torch.zeros(2, *shape),), path, dynamic_shapes=batch, external_data=False, verbose=False
    )


def quantize_static_int8(source: Path, path: Path, metadata_file: Path, calibration: object) -> float:
    """The static form that `--baseline` builds. Returns its seconds. `metadata_file` tells how data is prepared."""
    start_time = time.perf_counter()
    quantize_static(source, path, open_data_for_session(Session(metadata_file), calibration))
    return time.perf_counter() - start_time


def quantize_dynamic_int8(model: torch.nn.Module, sample: dict[str, np.ndarray], plain: Path, path: Path) -> None:
    """A transformer's stock export, and that file after onnxruntime's optimizer and its dynamic int8."""
    inputs = {name: torch.tensor(x) for name, x in sample.items()}
    dynamic_shapes = {
        name: dict.fromkeys(range(2 if x.ndim == 2 else 1), torch.export.Dim.DYNAMIC) for name, x in inputs.items()
    }
    torch.onnx.export(
        model.eval(), (), plain, kwargs=inputs, dynamic_shapes=dynamic_shapes, external_data=False, verbose=False
    )
    kind = "vit" if "pixel_values" in inputs else "bert"
    optimizer.optimize_model(str(plain), kind, opt_level=0).save_model_to_file(str(path))
    quantize_dynamic(path, path)


def write_int8_peers(source: Path, compressed: Path, calibration: object | None) -> dict[str, Path]:
    """Each form that `--baseline` tries, by label. One that fails on `source` is left out."""
    dataset = open_data_for_session(Session(compressed), calibration) if calibration else None
    peers = {}
    for form, write_file in list_int8_recipes(source, dataset).items():
        label, path = f"onnxruntime {form}", compressed.with_name(f"{compressed.stem}-{'-'.join(form.split())}.onnx")
        try:
            if not path.exists():
                write_file(path)
            peers[label] = Session(path).path
        except Exception as error:  # The quantizer raises any type.
            path.unlink(missing_ok=True)
            print(f"{label} fails: {summarize_error(error)}")
    return peers
