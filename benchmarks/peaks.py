"""The most operations that the processor does in a second, for each type of number.

The loops are spelled out in machine code, so that the limits depend on none of the compilers that they judge.
"""

import concurrent.futures
import ctypes
import dataclasses
import mmap
import os
import struct
import time
from typing import Literal

from spotweld import _core

CHAINS = 12  # Independent sums: enough for two multiply-add units with a latency of up to six cycles.
ITERATIONS = 4_000_000  # About 8 ms, against some 50 microseconds to wake a thread.
ATTEMPTS = 8

Numbers = Literal["float32", "bfloat16", "int8"]

# An opcode's map, its mandatory prefix as VEX numbers it, and its byte.
_OPCODES = {
    "vfmadd231ps": (2, 1, 0xB8),
    "vdpbf16ps": (2, 2, 0x52),
    "vpdpbusd": (2, 1, 0x50),
    "vpmaddubsw": (2, 1, 0x04),
    "vpmaddwd": (1, 1, 0xF5),
    "vpaddd": (1, 1, 0xFE),
    "tdpbf16ps": (2, 2, 0x5C),
    "tdpbsud": (2, 2, 0x5E),
}
_TILE_CONFIGURATION = struct.pack("B15x8H16x8B8x", 1, *[64] * 8, *[16] * 8)


@dataclasses.dataclass(frozen=True)
class Loop:
    instruction: str
    code: bytes  # Of `void(int64_t iterations, const void* tile_configuration)`.
    operations: int  # In an iteration. A product and its addition count as two.


def _encode(name: str, bits: int, result: int, first: int, second: int) -> bytes:
    """For registers below 16. The prefix holds their fourth bits, and all of `first`, inverted."""
    opcode_map, prefix, opcode = _OPCODES[name]
    upper = (result < 8) << 7 | 0x40 | (second < 8) << 5 | opcode_map
    middle = (15 - first) << 3 | prefix
    start = [0x62, upper | 0x10, middle | 4, 0x48] if bits == 512 else [0xC4, upper, middle | (bits == 256) << 2]
    return bytes([*start, opcode, 0xC0 | result % 8 << 3 | second % 8])


def _repeated(body: bytes) -> bytes:
    body += b"\x48\xff\xcf\x0f\x85"  # dec rdi; jnz
    return body + struct.pack("<i", -len(body) - 4)


def loop_for(numbers: Numbers, target: str) -> Loop:
    """The fastest way to sum such products on a target, as `describe_target` gives it."""
    if numbers != "float32" and "AMX" in target:
        name, depth = ("tdpbsud", 64) if numbers == "int8" else ("tdpbf16ps", 32)
        body = b"".join(_encode(name, 128, sums, 6 + sums % 2, 4 + sums // 2) for sums in range(4))
        configure, release = b"\xc4\xe2\x78\x49\x06", b"\xc4\xe2\x78\x49\xc0"
        return Loop(name, configure + _repeated(body) + release + b"\xc3", 2 * 4 * 16 * 16 * depth)
    bits = 512 if target.startswith("avx512") else 256
    if numbers == "int8":
        name, depth = "vpdpbusd" if "VNNI" in target else "vpmaddubsw", 4
    else:
        name, depth = ("vdpbf16ps", 2) if numbers == "bfloat16" and "BF16" in target else ("vfmadd231ps", 1)
    body, spare = b"", CHAINS + 1
    for sums in range(1, CHAINS + 1):
        if name == "vpmaddubsw":
            body += _encode(name, bits, spare, 0, 0) + _encode("vpmaddwd", bits, spare, spare, 0)
            body += _encode("vpaddd", bits, sums, sums, spare)
        else:
            body += _encode(name, bits, sums, 0, 0)
    clear, leave = b"\xc5\xfc\x77", b"\xc5\xf8\x77\xc3"  # vzeroall; and vzeroupper, ret
    return Loop(name, clear + _repeated(body) + leave, 2 * CHAINS * bits // 32 * depth)


def peak(threads: int, numbers: Numbers = "float32") -> float:
    """The operations in a second with the widest vectors: the best of a few attempts."""
    loop = loop_for(numbers, _core.describe_target(""))  # That also gets the permission to use AMX.
    executable = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    cores = sorted(os.sched_getaffinity(0))
    times = []
    with (
        mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE, prot=executable) as page,
        concurrent.futures.ThreadPoolExecutor(threads) as pool,
    ):
        page.write(loop.code)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_char_p)
        function = signature(ctypes.addressof(ctypes.c_char.from_buffer(page)))

        def run(thread: int) -> None:
            # Left alone, the system may keep two threads that have just woken on one core.
            os.sched_setaffinity(0, cores[thread % len(cores) :: threads])
            function(ITERATIONS, _TILE_CONFIGURATION)  # ctypes releases the GIL.

        for _ in range(ATTEMPTS):
            start = time.perf_counter()
            list(pool.map(run, range(threads)))
            times.append(time.perf_counter() - start)
    return loop.operations * ITERATIONS * threads / min(times)
