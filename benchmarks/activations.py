"""The KL divergence that int8 activations are planned to cost, beside what they cost on validation images.

Weights stay in float32. The plans are the widest one, which a small `--size` takes, and the near-lossless one.

python benchmarks/activations.py CALIBRATION VALIDATION [--only resnet50]
"""

import math
import time
from functools import partial
from pathlib import Path

import click
import numpy as np
from harness import print_table, report_targets
from imagenet import JOBS

from onnxpress import InputOptions
from onnxpress.compressor.calibration.activation_observer import run_fake_quantized
from onnxpress.compressor.calibration.proxy_losses import make_loss_function
from onnxpress.compressor.data.torch_datasets import convert_inputs_to_tensors
from onnxpress.pipeline.accuracy_search import ACTIVATION_LOSS_FRACTION, TARGET_LOSS
from onnxpress.pipeline.config import CompressionConfig
from onnxpress.pipeline.graph_analysis import GraphAnalysis
from onnxpress.pipeline.initialization import ModelArguments, open_pipeline
from onnxpress.runtime.metrics.output_metric import MAX_KL
from onnxpress.runtime.progress import ignore_progress

IMAGE_COUNT = 200
MAX_LOSSES = {"widest": math.inf, "near-lossless": ACTIVATION_LOSS_FRACTION * TARGET_LOSS}


def measure_plans(name: str, calibration: Path, validation: Path) -> dict[str, tuple[int, float, float]]:
    """For each plan: its int8 layer count, and its planned and measured KL divergence."""
    arguments = ModelArguments(f"timm:{name}", None, None, calibration, validation, InputOptions(), None, "cpu")
    with open_pipeline(arguments, CompressionConfig(size=1), time.perf_counter(), ignore_progress) as (
        pipeline,
        images,
    ):
        analysis = GraphAnalysis(pipeline.context.prepared.graph, pipeline.context)
        images = images.select(np.linspace(0, images.sample_count - 1, IMAGE_COUNT).astype(int))
        measure_loss = make_loss_function(analysis.graph, convert_inputs_to_tensors(images), ["scores"])
        plans = {
            label: analysis.plan_int8([x.name for x in analysis.layers], loss) for label, loss in MAX_LOSSES.items()
        }
        return {
            label: (
                len(x.layers),
                MAX_KL * x.loss,
                MAX_KL * measure_loss(partial(run_fake_quantized, analysis.graph, x.activation_params)),
            )
            for label, x in plans.items()
        }


@click.command(help=__doc__)
@click.argument("calibration", type=Path)
@click.argument("validation", type=Path)
@click.option("--only", default="", help="Only models whose name starts with this.")
def main(calibration: Path, validation: Path, only: str) -> None:
    rows, targets = [], {}
    for name in (name for name in JOBS if name.startswith(only)):
        for label, (layer_count, planned, measured) in measure_plans(name, calibration, validation).items():
            rows.append([name, label, layer_count, f"{planned:.4f}", f"{measured:.4f}"])
            targets[f"{name}, {label}: within 3x of the plan, or under 0.01"] = measured <= max(3 * planned, 0.01)
    print_table(["Model", "Plan", "int8 layers", "Planned KL", "Measured KL"], rows)
    report_targets(targets)


if __name__ == "__main__":
    main()
