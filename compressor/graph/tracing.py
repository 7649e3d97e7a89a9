"""Traces an `nn.Module` into a `ModelGraph` with `torch.export`."""

import contextlib
import gc
import io
import itertools
import logging
import operator
import warnings
from collections.abc import Collection, Container, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, is_concrete_int

from onnxpress.compressor.graph.diagnostics import SOURCE_META_KEY, explain_failure, find_source_line
from onnxpress.compressor.graph.equivalence import check_stateless
from onnxpress.compressor.graph.flat_model import FlatModel, run_example
from onnxpress.compressor.graph.folding import canonicalize_graph
from onnxpress.compressor.graph.model_graph import Inputs, ModelGraph, get_axis_sizes, resize_inputs
from onnxpress.compressor.graph.size_limits import (
    compile_guards,
    find_size_limits,
    format_size_limit,
    list_traced_sizes,
)
from onnxpress.runtime.tensor_spec import BATCH, AxisKind, DynamicAxes

_WRAPPER_PREFIX = "model."


def trace_model(
    model: FlatModel, example_inputs: Inputs, dynamic_axes: DynamicAxes, fixed_axes: Collection[str] = ()
) -> ModelGraph:
    """Trace `model` with as many of `dynamic_axes` as its code allows, but for `fixed_axes`, and canonicalize it.

    Raises:
        ValueError: The model does not run on `example_inputs`, or returns no tensor.
        ExportError: It cannot be traced.
        CheckFailed: It is random, or has state.
    """
    if not run_example(model, example_inputs):
        raise ValueError("the model returns no tensor")
    failures: list[Exception] = []

    def trace(axes: DynamicAxes, strict: bool = False, hint: Any = torch.export.Dim.DYNAMIC) -> Any:
        """The program and its inputs, or None."""
        sizes = get_axis_sizes(example_inputs, axes)
        inputs = example_inputs
        if 0 in axes[0]:
            sizes[BATCH] = 2
        elif 0 in dynamic_axes[0] and len(inputs[0]) == 2:
            inputs = tuple(x[:1] for x in inputs)
        # torch.export specializes a size of 1.
        inputs = tuple(x.clone() for x in resize_inputs(inputs, axes, {name: max(n, 2) for name, n in sizes.items()}))
        if sizes.keys() - {BATCH}:
            model.reset()
        try:
            with silence_torch():
                shapes = (make_dynamic_shapes(axes, hint),)
                return torch.export.export(model, inputs, dynamic_shapes=shapes, strict=strict), inputs
        except Exception as error:  # A model's own code can raise anything.
            failures.append(error)
            return None

    def generate_attempts() -> Iterator[tuple[DynamicAxes, bool]]:
        names = {name for axes in dynamic_axes for name in axes.values()}.difference(fixed_axes)
        requested = _select_axes(dynamic_axes, names)
        yield from ((requested, strict) for strict in (False, True)[: 1 + bool(names)])
        subsets = [names - {BATCH}, names & {BATCH}, set()]
        if len(names) > 2 and (traced := trace(requested, hint=torch.export.Dim.AUTO)):
            sizes = list_traced_sizes(traced[0], requested)
            subsets.insert(0, names - {name for name, size in sizes if is_concrete_int(size)})
        for subset in dict.fromkeys(map(frozenset, subsets)):
            if subset != names:
                yield _select_axes(dynamic_axes, subset), False

    for axes, strict in generate_attempts():
        if not (traced := trace(axes, strict)):
            continue
        graph = _convert_program(model, traced[0], traced[1], axes)
        if BATCH not in graph.size_limits or 1 in graph.size_limits[BATCH]:
            return replace(graph, notes=(*model.notes, *_describe_sizes(graph, dynamic_axes)))
        failures.append(ValueError("its code takes another path for a batch of one sample"))
    raise explain_failure("torch.export cannot trace", failures[-1]) from failures[-1]


def _select_axes(dynamic_axes: DynamicAxes, names: Container[str]) -> DynamicAxes:
    return tuple({axis: name for axis, name in axes.items() if name in names} for axes in dynamic_axes)


def _convert_program(
    model: FlatModel, program: torch.export.ExportedProgram, inputs: Inputs, axes: DynamicAxes
) -> ModelGraph:
    with silence_torch():
        evaluate_guards = compile_guards(program, axes)
        try:
            module = program.run_decompositions({}).module(check_guards=False)  # Removes in-place operators.
        except Exception as error:  # So can the operators that it calls.
            raise explain_failure("torch.export cannot trace", error) from error
    fx_graph, tensors, parameter_names = _extract_graph(module)
    canonicalize_graph(fx_graph, tensors)
    model.reset()
    graph = ModelGraph(
        fx_graph,
        tensors,
        inputs,
        model.input_names,
        tuple(run_example(model, inputs)),
        axes,
        output_axes=_classify_output_axes(program, axes, len(inputs[0])),
        parameter_names=parameter_names,
        is_per_call=model.options.is_per_call,
    )
    with silence_torch():
        model.reset()
        check_stateless(model, inputs, _list_random_operators(graph))
        return replace(graph, size_limits=find_size_limits(graph, model.run_fresh, evaluate_guards))


def _classify_output_axes(
    program: torch.export.ExportedProgram, axes: DynamicAxes, batch_size: int
) -> tuple[tuple[AxisKind, ...], ...]:
    batch_sizes = {str(size) for name, size in list_traced_sizes(program, axes) if name == BATCH}

    def classify(axis: int, size: Any) -> AxisKind:
        if str(size) in batch_sizes or (0 not in axes[0] and not axis and is_concrete_int(size) and size == batch_size):
            return "batch"
        return "static" if is_concrete_int(size) else "data" if has_free_unbacked_symbols(size) else "dynamic"

    outputs = program.graph.output_node().args[0][-len(program.graph_signature.user_outputs) :]
    return tuple(tuple(itertools.starmap(classify, enumerate(node.meta["val"].shape))) for node in outputs)


def _list_random_operators(graph: ModelGraph) -> list[str]:
    """Attention and recurrent layers have the same tag for their dropout, which is off in eval mode."""
    seeded = [
        node.target for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    ]
    names = dict.fromkeys(str(operator).split(".")[1] for operator in seeded)
    return [name for name in names if name not in ("scaled_dot_product_attention", "lstm", "gru")]


def _describe_sizes(graph: ModelGraph, requested: DynamicAxes) -> Iterator[str]:
    """Notes on the `requested` axes that are fixed or limited in `graph`."""
    for name, size in get_axis_sizes(graph.example_inputs, requested).items():
        if name not in graph.example_sizes:
            limit = f"batches of {size}" if name == BATCH else f"a {name} size of {size}"
            yield f"the model's code fixes its {name} size, so the file takes {limit} only"
    for name, sizes in graph.size_limits.items():
        cause = "fails or takes" if sizes.step > 1 else "takes"
        limit = format_size_limit(name, sizes)
        yield f"the file takes {limit}, and fails on any other, where the model's code {cause} another path"


def make_dynamic_shapes(dynamic_axes: DynamicAxes, hint: Any = torch.export.Dim.DYNAMIC) -> tuple[Any, ...]:
    """The `dynamic_shapes` of `torch.export`."""
    return tuple(dict.fromkeys(axes, hint) or None for axes in dynamic_axes)


@contextlib.contextmanager
def silence_torch() -> Iterator[None]:
    """Suppress the warnings, logs and graph dumps of torch's exporters. Their failures still raise.

    The garbage collector is paused too: it would traverse a deep graph's objects repeatedly as they accumulate.
    """
    previous_level = logging.root.manager.disable
    was_collecting = gc.isenabled()
    logging.disable(logging.CRITICAL)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
        if was_collecting:
            gc.enable()


def _extract_graph(module: fx.GraphModule) -> tuple[fx.Graph, dict[str, Any], frozenset[str]]:
    """A copy of the graph without its module and assertions, its tensors, and the names of its parameters.

    Tied tensors are merged.
    """
    parameter_names = set()
    fx_graph = fx.Graph()
    tensors = {}
    copies: dict[fx.Node, fx.Node] = {}
    by_identity: dict[Any, fx.Node] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(module)
            identity = (value.data_ptr(), value.shape, value.stride()) if isinstance(value, Tensor) else id(value)
            if identity not in by_identity:
                name = node.target.removeprefix(_WRAPPER_PREFIX)
                tensors[name] = value.detach() if isinstance(value, Tensor) else value
                by_identity[identity] = fx_graph.get_attr(name)
                parameter_names.update([name] if isinstance(value, nn.Parameter) else [])
            copies[node] = by_identity[identity]
        elif node.op == "placeholder":
            copies[node] = fx_graph.placeholder(node.name)
        elif node.op == "output" or node.users:
            copies[node] = fx_graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {
                "rank": getattr(node.meta.get("val"), "ndim", None),
                SOURCE_META_KEY: find_source_line(node.meta.get("stack_trace") or ""),
            }
    return fx_graph, tensors, frozenset(parameter_names)
