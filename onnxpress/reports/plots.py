"""Plots of runs, highway gates and size sweeps."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onnxpress.compressor.runs.record import CONTROL_KINDS, Round, RunRecord
from onnxpress.pipeline.result import Result
from onnxpress.reports.figures import add_literal_legend, create_figure, save_figure
from onnxpress.results import Gates
from onnxpress.runtime.metrics.output_kinds import find_headline_key, get_statistics

_MAX_CURVE_COUNT = 7  # More learning curves are unreadable in one plot.
# Runs that differ only in these settings share a line.
_UNLABELLED_SETTINGS = ["seed", "starting_weights", "model_or_loss", "sparsity", "method", "one_shot"]
_UNLABELLED_SETTINGS += ["controls", "control_every", "curve_points"]


def plot_run(run: RunRecord) -> None:
    """Write the plots that apply to `run` into its directory."""
    figure, axes = create_figure()
    _draw_learning_curves(axes, run.rounds)
    save_figure(figure, run.path / "learning.png")
    if len(run.rounds) > 1:
        figure, axes = create_figure()
        draw_accuracy(axes, [run])
        save_figure(figure, run.path / "accuracy.png")
    if run.settings["method"] == "early-bird":
        from onnxpress.compressor.tickets.early_bird import compute_mask_distances  # `plot` needs no torch.

        figure, axes = create_figure()
        masks = list(run.read_tensors("round-00/search")[0]["masks"])
        edges = np.arange(len(masks) + 1) + 0.5
        mesh = axes.pcolormesh(edges, edges, compute_mask_distances(masks).numpy(), cmap="viridis_r", vmin=0)
        figure.colorbar(mesh, label="fraction of channels that differ")
        axes.set(xlabel="check", ylabel="check", title="Distance between channel masks")
        axes.locator_params(integer=True)
        axes.grid(False)
        save_figure(figure, run.path / "mask-distance.png")


def plot_gates(gates: Gates, activity: np.ndarray, path: Path) -> None:
    """`activity` is (layers, units), with NaN where a layer is narrower."""
    figure = Figure(figsize=(7, 6), layout="constrained")
    gate_axes, loss_axes = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    layers = np.arange(1, len(activity) + 1)
    mesh = gate_axes.pcolormesh(layers, np.arange(activity.shape[1]), activity.T, vmin=0, shading="nearest")
    figure.colorbar(mesh, ax=gate_axes, label="mean transform gate")
    gate_axes.set(ylabel="unit", title="Gate activity")
    loss_axes.plot(layers, [layer.closed_loss for layer in gates.layers], marker=".", label="that layer closed")
    loss_axes.axhline(gates.loss, color="grey", linestyle="--", label="none closed")
    loss_axes.set(xlabel="highway layer", ylabel=gates.measure, yscale="log" if gates.loss > 0 else "linear")
    loss_axes.legend()
    save_figure(figure, path)


def draw_accuracy(axes: Axes, runs: Sequence[RunRecord]) -> None:
    """Each line is a method or a control. Options that differ between the runs are added to its label."""
    rounds = [round_ for run in runs for round_ in run.rounds]
    has_accuracy = all(round_.accuracy for round_ in rounds)
    varying = [
        name
        for name in dict.fromkeys(name for run in runs for name in run.settings if name not in _UNLABELLED_SETTINGS)
        if len({str(run.settings[name]) for run in runs if name in run.settings}) > 1
    ]
    lines: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        detail = "".join(f", {name} {run.settings[name]}" for name in varying if name in run.settings)
        for round_ in run.rounds:
            label = "dense" if round_.kind in ("dense", "twin") else str(run.settings["method"])
            label += f" {round_.kind}" * (round_.kind in CONTROL_KINDS[:2]) + detail
            if round_.kind != "search":
                lines[label][float(f"{100 * round_.remaining:.3g}")].append(
                    round_.accuracy.value if has_accuracy and round_.accuracy else round_.loss
                )
    for i, (label, points) in enumerate(lines.items()):
        xs = sorted(points)
        color = f"C{i}"
        means, lows, highs = (np.array([f(points[x]) for x in xs]) for f in (np.mean, np.min, np.max))
        if label.startswith("dense"):
            axes.axhline(means[-1], linestyle="--", label=label, color=color)
            axes.axhspan(lows[-1], highs[-1], alpha=0.15, linewidth=0, color=color)
        else:
            error_bars = np.abs([means - lows, highs - means])
            axes.errorbar(xs, means, error_bars, marker="o", markersize=4, capsize=2, label=label, color=color)
    axes.set(xscale="log", xlabel="weights remaining, %", ylabel="accuracy, %" if has_accuracy else "loss")
    axes.set_xlim(100, 80 * min((round_.remaining for round_ in rounds), default=1.0))
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    add_literal_legend(axes)


def _draw_learning_curves(axes: Axes, rounds: Sequence[Round]) -> None:
    main_rounds = [round_ for round_ in rounds if round_.kind not in CONTROL_KINDS]
    shown = [
        main_rounds[i] for i in np.unique(np.linspace(0, len(main_rounds) - 1, _MAX_CURVE_COUNT).round().astype(int))
    ]
    shown += [
        round_
        for round_ in rounds
        if round_.kind in CONTROL_KINDS and round_.name.startswith((main_rounds[-1].name, "round-00"))
    ]
    has_accuracy = all(round_.accuracy for round_ in rounds)
    for i, round_ in enumerate(shown):
        steps = [point[0] for point in round_.curve]
        values = [point[3 if has_accuracy else 2] for point in round_.curve]
        color = colormaps["viridis"](0.9 * i / len(shown))
        dashes = "--" if round_.kind in CONTROL_KINDS else "-"
        axes.plot(steps, values, dashes, color=color, marker=".", label=f"{round_.kind}, {round_.remaining:.1%}")
    axes.set(
        xlabel="step",
        ylabel="accuracy, %" if has_accuracy else "loss",
        title="Learning curves, on samples not trained on",
    )
    axes.legend()


def plot_sweep(results: Sequence[Result], path: Path) -> Path:
    figure, axes = create_figure()
    outputs = [result.accuracy.outputs for result in results if result.accuracy]
    for name, metrics in outputs[0].items():
        key = find_headline_key(metrics)
        assert key  # Every result was compared with its reference.
        points = [output[name][key] for output in outputs]
        error_bars = [[max(x.value - x.low, 0) for x in points], [max(x.high - x.value, 0) for x in points]]
        sizes = [result.bytes / 1e6 for result in results]
        label = f"{name}: {get_statistics(metrics)[key].label}"
        axes.errorbar(sizes, [x.value for x in points], error_bars, marker="o", capsize=3, label=label)
    axes.set(xlabel="file size, MB", title=f"From {results[0].original_bytes / 1e6:.3g} MB, with 95% intervals")
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    add_literal_legend(axes)
    return save_figure(figure, path)
