"""onnxruntime sessions on a chosen provider and thread count."""

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import onnxruntime

from onnxpress.runtime.hardware import count_usable_cores
from onnxpress.runtime.inference.providers import Provider
from onnxpress.runtime.tensor_spec import TensorSpec
from onnxpress.runtime.validation import require_file

MAX_BATCH_SIZE_KEY = "onnxpress.max_batch_size"  # In the metadata of a file that fails on larger batches.
_SPIN_SETTINGS = {
    "within_calls": ("session.force_spinning_stop", "1"),
    "never": ("session.intra_op.allow_spinning", "0"),
}


class Session:
    """A loaded `.onnx` file.

    Args:
        provider: `cpu`, `cuda`, or any installed provider, as `Provider.from_spec` takes it.
        threads: By default, the number of cores available to this process.
        spin: When idle threads busy-wait. `always` is onnxruntime's default, but slows concurrent work.
        optimized_path: Where to save the optimized graph.
        profile_prefix: The path prefix of the trace that `end_profiling` writes.

    Raises:
        ValueError: The file does not load, or the provider is missing or does not start.
    """

    def __init__(
        self,
        path: str | Path,
        provider: str = "cpu",
        threads: int | None = None,
        spin: Literal["always", "within_calls", "never"] = "always",
        optimized_path: Path | None = None,
        profile_prefix: Path | None = None,
    ) -> None:
        self.path = require_file(path)
        self.provider = provider
        self.threads = threads or count_usable_cores()
        self._provider = Provider.from_spec(provider)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4  # Failures reach the caller as exceptions.
        if spin != "always":
            options.add_session_config_entry(*_SPIN_SETTINGS[spin])
        if optimized_path:
            options.optimized_model_filepath = str(optimized_path)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        if profile_prefix:
            options.enable_profiling = True
            options.profile_file_prefix = str(profile_prefix)
        start_time = time.perf_counter()
        self._session = self._provider.create_session(self.path, options)
        self.load_seconds = time.perf_counter() - start_time
        self.reopen: Callable[[], Session] = partial(Session, path, provider, threads, spin)
        self.inputs = [_make_tensor_spec(value) for value in self._session.get_inputs()]
        self.outputs = [_make_tensor_spec(value) for value in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.producer: str = self._session.get_modelmeta().producer_name
        self._input_names = [spec.name for spec in self.inputs]
        is_bindable = all(spec.dtype in np.sctypeDict for spec in self.inputs + self.outputs)
        self._output_device = self._provider.output_device if is_bindable else None

    @property
    def fixed_batch_size(self) -> int | None:
        return self.inputs[0].shape[0] if self.inputs and self.inputs[0].shape else None

    @property
    def max_batch_size(self) -> int | None:
        return int(self.metadata[MAX_BATCH_SIZE_KEY]) if MAX_BATCH_SIZE_KEY in self.metadata else None

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            if not self._output_device:
                return self._session.run(None, dict(zip(self._input_names, inputs, strict=True)))
            self._session.run_with_iobinding(binding := self._make_io_binding(inputs))
            return binding.copy_outputs_to_cpu()
        except Exception as error:  # onnxruntime's exceptions share no narrower base.
            shapes = ", ".join(str(array.shape) for array in inputs)
            raise ValueError(f"onnxruntime cannot run {self.path.name} on input of shape {shapes}: {error}") from error

    def bind_inputs(self, inputs: Sequence[np.ndarray]) -> Callable[[], object]:
        """A callable that runs `inputs` with no wrapper overhead, for timing. On a GPU, they stay on the device."""
        self(inputs)
        if self._output_device:
            return partial(self._session.run_with_iobinding, self._make_io_binding(inputs))
        return partial(self._session.run, None, dict(zip(self._input_names, inputs, strict=True)))

    def release_memory(self) -> None:
        """Shrink onnxruntime's CPU arena. That happens only at the end of a call, so this starts a cancelled one."""
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        options.terminate, options.log_severity_level = True, 4
        inputs = {
            spec.name: np.zeros([n or 1 for n in spec.shape], np.str_ if spec.dtype == "string" else spec.dtype)
            for spec in self.inputs
        }
        with contextlib.suppress(onnxruntime.capi.onnxruntime_pybind11_state.Fail):
            self._session.run(None, inputs, options)

    def end_profiling(self) -> Path:
        return Path(self._session.end_profiling())

    def _make_io_binding(self, inputs: Sequence[np.ndarray]) -> onnxruntime.IOBinding:
        binding = self._session.io_binding()
        for name, array in zip(self._input_names, inputs, strict=True):
            binding.bind_cpu_input(name, array)
        for spec in self.outputs:
            binding.bind_output(spec.name, self._output_device, int(self._provider.options.get("device_id", 0)))
        binding.synchronize_inputs()
        return binding


def _make_tensor_spec(value: onnxruntime.NodeArg) -> TensorSpec:
    element = value.type[len("tensor(") : -1] if value.type.startswith("tensor(") else value.type
    dtype = {"float": "float32", "double": "float64"}.get(element, element)
    names = {axis: n for axis, n in enumerate(value.shape) if isinstance(n, str) and n.strip("?")}
    return TensorSpec(value.name, dtype, tuple(n if isinstance(n, int) else None for n in value.shape), names)
