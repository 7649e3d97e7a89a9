"""The served models, each with its queue and its metrics."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.metadata import PRODUCER, Metadata, Tokenizer
from onnxpress.runtime.server.batch_independence import find_row_coupling, find_signature_obstacle
from onnxpress.runtime.server.batching import Batcher
from onnxpress.runtime.server.classification import format_top_classes
from onnxpress.runtime.server.encoded_inputs import Calls, check_aspect_ratio, create_input_decoder
from onnxpress.runtime.server.limits import Limits
from onnxpress.runtime.server.protocol import DATATYPES, Request, RequestError, Signature
from onnxpress.runtime.tensor_spec import TensorSpec

TokenizerLoader = Callable[[Path, Tokenizer], Any]
"""Given a file and its tokenizer record, returns a `tokenizers.Tokenizer` that pads and truncates."""
_RECIPE_FIELDS = ("preprocessing", "embedded_preprocessing", "tokenizer")
_LATENCY_BUCKETS = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)


class ServerMetrics:
    """The server's Prometheus registry. No label contains client input."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        common: dict[str, Any] = {"namespace": "onnxpress", "registry": self.registry}
        self.requests = Counter("requests", "Inference requests answered.", ["model", "status"], **common)
        self.waiting = Gauge("queued_requests", "Requests waiting for the model.", ["model"], **common)
        histogram: Any = partial(Histogram, labelnames=["model"], buckets=_LATENCY_BUCKETS, **common)
        self.request_seconds = histogram("request_seconds", "From a successful request's headers to its response.")
        self.call_seconds = histogram("call_seconds", "One call of the model.")
        self.batch_requests = histogram("batch_requests", "Requests in one call.", buckets=[2**n for n in range(8)])


class ServedModel:
    """A file served under its stem.

    Args:
        has_independent_rows: The operator vouches for that, so the graph is not analyzed.

    Attributes:
        unbatched_reason: Why requests are not batched, or None if they are.
    """

    def __init__(
        self,
        session: Session,
        limits: Limits,
        metrics: ServerMetrics,
        has_independent_rows: bool,
        load_tokenizer: TokenizerLoader,
    ) -> None:
        self.name = name = session.path.stem
        # Other tools' files often give one name to unrelated axes, which onnxruntime allows.
        inputs = [spec if session.producer == PRODUCER else replace(spec, axis_names={}) for spec in session.inputs]
        self._metadata = Metadata()
        with contextlib.suppress(ValueError):  # A file of a newer format still takes tensors.
            self._metadata = Metadata.from_properties(session.metadata)
        self._decoder = create_input_decoder(self._metadata, inputs, limits, partial(load_tokenizer, session.path))
        self._decoding_executor, self._decoding_count, self._max_queue = ThreadPoolExecutor(1), 0, limits.max_queue
        signature = Signature.from_specs(name, inputs, session.outputs)
        self.signature = replace(signature, encoded_kind=self._decoder.kind if self._decoder else None)
        self._output_names = [spec.name for spec in session.outputs]
        max_batch = min(limits.max_batch, session.max_batch_size or limits.max_batch)
        self.unbatched_reason = find_signature_obstacle(session) if max_batch > 1 else "--max-batch is 1"
        if not (self.unbatched_reason or has_independent_rows) and (coupling := find_row_coupling(session, max_batch)):
            self.unbatched_reason = f"{coupling}; if its rows are independent, give --independent-rows {name}"
        self._max_batch = 1 if self.unbatched_reason else max_batch
        sizes, durations = metrics.batch_requests.labels(name), metrics.call_seconds.labels(name)

        def observe(requests: int, seconds: float) -> None:
            sizes.observe(requests)
            durations.observe(seconds)

        self.batcher = Batcher(session, self._max_batch, limits.max_queue, observe, session.release_memory)
        self.get_status_counter = cache(partial(metrics.requests.labels, name))
        self.request_seconds = metrics.request_seconds.labels(name)
        metrics.waiting.labels(name).set_function(self.batcher.count_waiting)

    @property
    def unsupported_outputs(self) -> list[str]:
        return [name for name in self._output_names if name not in self.signature.outputs]

    async def infer(self, request: Request) -> dict[str, np.ndarray]:
        """Every output by name, as its top classes where `request` asks for those."""
        if request.encoded_rows:
            parts = [await self.batcher.submit(inputs) for inputs in await self._decode(request.encoded_rows)]
            if len({tuple(y.shape[1:] for y in outputs) for outputs in parts}) > 1:
                raise RequestError("the outputs of these images differ in shape; send each in a request of its own")
            outputs = parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))
        else:
            if self._metadata.embedded_preprocessing:
                check_aspect_ratio(request.inputs[0].shape[1], request.inputs[0].shape[2], "the image")
            outputs = await self.batcher.submit(request.inputs)
        results = dict(zip(self._output_names, outputs, strict=True))
        for name, count in request.class_counts.items():
            results[name] = format_top_classes(results[name], count, self._metadata.labels or self._metadata.classes)
        return results

    async def _decode(self, rows: Sequence[Sequence[bytes]]) -> Calls:
        assert self._decoder
        if self._decoding_count >= self._max_queue:
            raise RequestError(f"the model's queue of {self._max_queue} requests is full; try again later", 429)
        self._decoding_count += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._decoding_executor, self._decoder.decode, rows)
        finally:
            self._decoding_count -= 1

    def get_metadata(self) -> dict[str, Any]:
        def describe_tensors(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
            return [{"name": x.name, "datatype": DATATYPES[x.dtype], "shape": _to_protocol_shape(x)} for x in specs]

        inputs = describe_tensors(self.signature.inputs.values())
        outputs = describe_tensors(self.signature.outputs.values())
        description = {
            "name": self.name,
            "versions": ["1"],
            "platform": "onnx_onnxv1",
            "inputs": inputs,
            "outputs": outputs,
        }
        metadata = self._metadata
        parameters = {
            "labels": metadata.labels or metadata.classes,
            "encoded_input": self.signature.encoded_kind,
            **{key: asdict(x) for key in _RECIPE_FIELDS if (x := getattr(metadata, key))},
        }
        parameters = {key: value for key, value in parameters.items() if value}
        return description | {"parameters": parameters} if parameters else description

    def get_config(self) -> dict[str, Any]:
        """Triton's model configuration, in which a batching model has a `max_batch_size` and omits the batch axis."""

        def describe_tensors(specs: Iterable[TensorSpec]) -> list[dict[str, Any]]:
            types = {**DATATYPES, "string": "STRING"}
            return [
                {
                    "name": x.name,
                    "data_type": f"TYPE_{types[x.dtype]}",
                    "dims": _to_protocol_shape(x)[0 if self.unbatched_reason else 1 :],
                }
                for x in specs
            ]

        return {
            "name": self.name,
            "platform": "onnxruntime_onnx",
            "input": describe_tensors(self.signature.inputs.values()),
            "output": describe_tensors(self.signature.outputs.values()),
        } | (
            {"max_batch_size": 0}
            if self.unbatched_reason
            else {"max_batch_size": self._max_batch, "dynamic_batching": {}}
        )


def _to_protocol_shape(spec: TensorSpec) -> list[int]:
    return [-1 if n is None else n for n in spec.shape]
