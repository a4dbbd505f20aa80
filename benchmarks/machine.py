"""What this machine is, and how fast it copies."""

import importlib.metadata
import platform
import re
from pathlib import Path

import torch

import spotweld
from benchmarks.timing import Turn, turn_of
from spotweld import _core
from spotweld._base.options import read_environment


def describe() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = [f"Spotweld {spotweld.__version__}", f"Python {platform.python_version()}"]
    for package in ("torch", "onnxruntime", "openvino", "transformers"):
        versions += [f"{package} {found.version}" for found in importlib.metadata.distributions(name=package)][:1]
    return (
        f"{processor[1] if processor else platform.machine()}, {_core.describe_target(read_environment().isa)}, "
        f"{torch.get_num_threads()} threads; {', '.join(versions)}"
    )


def copy_turn(traffic_bytes: int, allocating: bool = False) -> Turn:
    """A threaded copy whose reads and writes add up to `traffic_bytes`."""
    source = torch.ones(max(1, traffic_bytes // (2 * torch.float32.itemsize)), dtype=torch.float32)
    return turn_of(source.clone) if allocating else turn_of(torch.zeros_like(source).copy_, source)
