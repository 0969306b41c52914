"""Check the model of torch's caching allocator against torch's own compiled one, without a GPU.

The library of a CUDA build runs on a stand-in for the driver. Both allocators get the requests of
the traces that fit_allocator.py draws: with memory to spare, with the least that the model needs,
and with half of that reserve. It needs g++, and exits with 1 if any figure differs.

example:
  pip install --no-deps -t /tmp/cuda torch==2.11.0 nvidia-cuda-{runtime==13.0.96,crt==13.0.88}
  python scripts/check_allocator.py /tmp/cuda /tmp/traces
"""

import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from allocator.samples import traced_job
from benchmark_common import new_parser

from autotune.trainers.proxies.caching_allocator import OutOfMemory, new_allocator
from autotune.trainers.proxies.reserve import Request, peak_live_bytes, replay, reserve_of

SOURCES = Path(__file__).parent / "allocator"
RUNTIME = "libcudart.so.13"
UNLIMITED_BYTES = 2**39


class Figures(NamedTuple):
    """This is how a replay went."""

    peak_reserved_bytes: int
    retries: int
    ran_out: int


def build(packages: Path, folder: Path) -> Path:
    """Compile the stand-in and the program that replays, and return the program."""
    libraries, versions = packages / "torch/lib", folder / "versions"
    versions.write_text(f"{RUNTIME} {{ global: *; }};")
    compiler = ["g++", "-std=c++17", "-w", f"-I{packages}/nvidia/cu13/include"]
    shared = ["-shared", "-fPIC", f"-Wl,-soname,{RUNTIME},--version-script,{versions}"]
    subprocess.check_call([*compiler, *shared, SOURCES / "fake_cudart.cpp", "-o", folder / RUNTIME])
    linked = [folder / RUNTIME, libraries / "libc10_cuda.so", libraries / "libc10.so"]
    # The stand-in has only the functions that the allocator calls.
    options = [f"-Wl,--allow-shlib-undefined,-rpath,{folder}:{libraries}", "-o", folder / "replay"]
    source = [f"-I{packages}/torch/include", SOURCES / "replay.cpp"]
    subprocess.check_call([*compiler, *source, *linked, *options])
    return folder / "replay"


def in_torch(program: Path, lines: str, limit_bytes: int, *, expandable: bool) -> Figures:
    """Return what torch's allocator does with these lines of requests."""
    environment = {"PYTORCH_ALLOC_CONF": f"expandable_segments:{expandable}"}
    command = [str(program), str(limit_bytes)]
    printed = subprocess.check_output(command, input=lines, text=True, env=environment)
    return Figures(*map(int, printed.split()))


def in_model(requests: Sequence[Request], limit_bytes: int, *, expandable: bool) -> Figures:
    """Return what the model does with the requests."""
    allocator = new_allocator(expandable=expandable, limit_bytes=limit_bytes)
    ran_out = False
    try:
        replay(requests, allocator)
    except OutOfMemory:
        ran_out = True
    return Figures(allocator.peak_reserved_bytes, allocator.retries, ran_out)


def compare(program: Path, requests: Sequence[Request], counts: Counter[str]) -> None:
    """Replay one stage in both allocators under each limit, and count how that went."""
    lines = "".join(f"{number} {size} {stream or 0}\n" for number, size, stream in requests)
    live_bytes = peak_live_bytes(requests)
    for expandable in (False, True):
        least_bytes = reserve_of(requests, expandable=expandable).least_bytes
        limits = {
            "memory to spare": UNLIMITED_BYTES,
            "the least reserve": live_bytes + least_bytes,
            "half of it": live_bytes + least_bytes // 2,
        }
        for name, limit_bytes in limits.items():
            real = in_torch(program, lines, limit_bytes, expandable=expandable)
            modelled = in_model(requests, limit_bytes, expandable=expandable)
            counts["replays"] += 1
            counts["with retries"] += real.retries > 0
            counts[f"out of memory with {name}"] += real.ran_out
            counts["different"] += real != modelled
            if real != modelled:
                print(f"{expandable=}, {name}: torch has {real}, and the model {modelled}")


def main() -> int:
    """Compare the allocators, and return the exit status."""
    parser = new_parser(__doc__)
    parser.add_argument("packages", type=Path, help="a folder with torch for CUDA 13, unpacked")
    parser.add_argument("cache", type=Path, help="the folder of traces, as for fit_allocator.py")
    parser.add_argument("--jobs", type=int, default=20, help="(default: 20)")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)

    counts = Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        program = build(arguments.packages.resolve(), Path(folder))
        for seed in range(arguments.jobs):
            _, _, stages = traced_job(seed, arguments.cache)
            for _, _, requests in stages:
                compare(program, requests, counts)
    for name, count in counts.items():
        print(f"{name}: {count}")
    return int(counts["different"] > 0)


if __name__ == "__main__":
    sys.exit(main())
