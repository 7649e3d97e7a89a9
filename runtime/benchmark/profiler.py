"""Node placement and time per operator, from onnxruntime's profiler."""

import json
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxpress.runtime.inference.providers import get_short_name
from onnxpress.runtime.inference.session import Session
from onnxpress.runtime.random_inputs import make_inputs_of_shapes, resolve_input_shapes
from onnxpress.runtime.temporary_files import create_temporary_directory

_PROFILED_CALL_COUNT, _REPORTED_OPERATOR_COUNT = 5, 5  # Enough calls for a median that excludes the cold one.
_INT8_OPERATOR = re.compile(r"^QLinear|^QGemm|Integer|QuantizeMatMul|NBits")


@dataclass(frozen=True)
class OperatorProfile:
    """A profile of the optimized graph. A compiling provider reports each partition as one node.

    Attributes:
        nodes: The node count on each provider.
        slowest: The operators that take most time, with their fractions of the total.
        cpu_int8_count: The nodes of int8 arithmetic that run on the CPU.
    """

    nodes: dict[str, int]
    slowest: dict[str, float]
    cpu_int8_count: int


def profile_operators(session: Session, inputs: Sequence[np.ndarray]) -> OperatorProfile:
    """Profile a second session of the file, because profiling slows every call."""
    with create_temporary_directory() as directory:
        profiled_session = Session(session.path, session.provider, session.threads, profile_prefix=directory / "trace")
        for _ in range(_PROFILED_CALL_COUNT):
            profiled_session(inputs)
        events = json.loads(profiled_session.end_profiling().read_bytes(), strict=False)
    durations = defaultdict(list)
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            details = event["args"]
            durations[details["provider"], details["op_name"], details["node_index"], event["name"]].append(
                event["dur"]
            )
    times: dict[str, float] = defaultdict(float)
    for (_, operator, *_), node_durations in durations.items():
        times[operator] += statistics.median(node_durations) * len(
            node_durations
        )  # A node in a loop runs many times a call.
    total = sum(times.values()) or 1.0
    return OperatorProfile(
        dict(Counter(get_short_name(provider) for provider, *_ in durations).most_common()),
        {
            name: times[name] / total
            for name in sorted(times, key=times.__getitem__, reverse=True)[:_REPORTED_OPERATOR_COUNT]
        },
        sum(
            get_short_name(provider) == "cpu" and bool(_INT8_OPERATOR.search(name)) for provider, name, *_ in durations
        ),
    )


def describe_int8_fallback(session: Session) -> str | None:
    """A note, if the file's int8 nodes run on the CPU although the session is for another provider."""
    if get_short_name(session.provider.partition(":")[0]) == "cpu":
        return None
    try:
        inputs = make_inputs_of_shapes(session, resolve_input_shapes(session, None, None))
        count = profile_operators(session, inputs).cpu_int8_count
    except ValueError:  # The model rejects random inputs.
        return None
    advice = "for a GPU, compress with --target gpu"
    return (
        f"{count} int8 nodes of {session.path.name} run on the CPU, not on {session.provider}; {advice}"
        if count
        else None
    )
