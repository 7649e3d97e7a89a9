"""The host's hardware and library versions, and the number of cores available to this process."""

import math
import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import psutil

_CGROUP_ROOT, _PROCESS_CGROUP, _CPU_INFO = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"), Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Machine:
    """Hardware and versions. `cores` are those that this process may use."""

    cpu: str
    cores: int
    gpus: tuple[str, ...]
    system: str
    versions: dict[str, str]


def describe_machine() -> Machine:
    cpu_match = re.search(r"model name\s*: (.+)", _CPU_INFO.read_text()) if _CPU_INFO.exists() else None
    gpus: tuple[str, ...] = ()
    if shutil.which("nvidia-smi"):
        query = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True)
        gpus = () if query.returncode else tuple(query.stdout.decode().splitlines())
    versions = {"onnxruntime": onnxruntime.__version__, "numpy": np.__version__, "python": platform.python_version()}
    cpu = cpu_match[1] if cpu_match else platform.processor() or platform.machine()
    return Machine(cpu, count_usable_cores(), gpus, f"{platform.system()} {platform.machine()}", versions)


def count_usable_cores() -> int:
    """The physical core count, within the affinity and cgroup quota. onnxruntime's default ignores those two."""
    core_count = os.process_cpu_count() or 1
    core_count = min(core_count, psutil.cpu_count(logical=False) or core_count)
    cgroup_match = (
        re.search(r"^0::/(.*)", _PROCESS_CGROUP.read_text(), re.MULTILINE) if _PROCESS_CGROUP.exists() else None
    )
    group = Path(cgroup_match[1] if cgroup_match else "")
    limits = [[_CGROUP_ROOT / directory / "cpu.max"] for directory in (group, *group.parents)]
    limits.append([_CGROUP_ROOT / "cpu/cpu.cfs_quota_us", _CGROUP_ROOT / "cpu/cpu.cfs_period_us"])  # cgroup v1.
    for files in limits:
        if files[0].exists():
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota not in ("max", "-1"):
                core_count = min(core_count, math.ceil(int(quota) / int(period)))
    return core_count
