"""Execution providers by name, built in or from a plugin, without onnxruntime's silent fallback to the CPU."""

import functools
import importlib
import json
import pkgutil
import re
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime

_PLUGIN_PREFIX = "onnxruntime_ep_"
_CUDA = "CUDAExecutionProvider"
# For providers that compute in GPU memory: the I/O binding device type on which outputs can stay.
_OUTPUT_DEVICES = {
    "cuda": "cuda",
    "tensorrt": "cuda",
    "nvtensorrtrtx": "cuda",
    **dict.fromkeys(("rocm", "migraphx", "dml", "webgpu"), "cpu"),
}


@dataclass(frozen=True)
class Provider:
    """An installed provider, by its full name. `devices` are a plugin's."""

    name: str
    options: dict[str, str] = field(default_factory=dict)
    devices: tuple[onnxruntime.OrtEpDevice, ...] = ()

    @classmethod
    def from_spec(cls, spec: str) -> Provider:
        """Resolve text such as `cpu`, `CUDAExecutionProvider` or `cuda:device_id=1`.

        Raises:
            ValueError: The provider is not installed, or finds no device.
        """
        name, *settings = re.split(r":(?=[\w.]+=)", spec)  # Any other colon belongs to a value.
        if ":" in name:
            raise ValueError(f"a provider's options are written as in cuda:device_id=1; got {spec!r}")
        options = {key: value for key, _, value in (setting.partition("=") for setting in settings)}
        short_name = get_short_name(name)
        built_in = {get_short_name(provider): provider for provider in _list_built_in_providers()}
        if short_name in built_in:
            return cls(built_in[short_name], options)
        packages = [module.name for module in pkgutil.iter_modules() if module.name.startswith(_PLUGIN_PREFIX)]
        plugins = {get_short_name(_register_plugin(package)): _register_plugin(package) for package in packages}
        if short_name not in plugins:
            raise ValueError(f"this onnxruntime has no {name} provider; it has {', '.join([*built_in, *plugins])}")
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugins[short_name]]
        if not devices:
            raise ValueError(f"the {name} plugin is installed, but finds no device that it supports on this machine")
        return cls(plugins[short_name], options, (devices[0],))

    @property
    def output_device(self) -> str | None:
        """The device type for bound outputs, or None if the provider needs no I/O binding."""
        return _OUTPUT_DEVICES.get(get_short_name(self.name))

    def create_session(self, path: Path, session_options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        """Load a file on this provider. By default, onnxruntime would fall back to the CPU without raising."""
        options = dict(self.options)
        providers = []
        if get_short_name(self.name) == "openvino":  # It has a thread pool of its own.
            threads = {"CPU": {"INFERENCE_NUM_THREADS": str(session_options.intra_op_num_threads)}}
            options.setdefault("load_config", json.dumps(threads))
        if self.devices:
            session_options.add_provider_for_devices(list(self.devices), options)
        else:
            providers.append((self.name, options))
        if self.output_device == "cuda" and not self.devices:
            onnxruntime.preload_dlls()  # It finds the CUDA that pip installed.
            if self.name != _CUDA:  # Nodes that TensorRT does not support fall back to CUDA.
                providers.append((_CUDA, {"device_id": options.get("device_id", "0")}))
        try:
            session = onnxruntime.InferenceSession(path, session_options, providers or None, enable_fallback=False)
        except Exception as error:  # onnxruntime's exceptions share no narrower base.
            raise ValueError(f"onnxruntime cannot load {path} on {get_short_name(self.name)}: {error}") from error
        if self.name not in session.get_providers():
            raise ValueError(f"{self.name} is installed but did not start; check its drivers and libraries")
        return session


def get_short_name(provider: str) -> str:
    return provider.strip().lower().removesuffix("executionprovider")


@functools.cache
def _list_built_in_providers() -> tuple[str, ...]:
    """Cached, because a plugin joins onnxruntime's list once it is registered."""
    return tuple(onnxruntime.get_available_providers())


@functools.cache
def _register_plugin(package: str) -> str:
    """Load a plugin's library, and return its provider name."""
    try:
        plugin = importlib.import_module(package)
        onnxruntime.register_execution_provider_library(package, plugin.get_library_path())
        return plugin.get_ep_name()
    except Exception as error:
        raise ValueError(f"onnxruntime {onnxruntime.__version__} cannot load the plugin {package}: {error}") from error
