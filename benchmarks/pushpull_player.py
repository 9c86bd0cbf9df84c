"""One process of benchmarks/pushpull.py. It runs in the contender's own interpreter, and writes its figures as JSON.

Every contender does the same: fill the arrays with new values, meet at a barrier, sum them in place over all replicas,
and check every element. Only the sum is timed.
"""

import json
import math
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np

BLOCK = 2**18


def resnet50_sizes():
    sizes, inputs = [64 * 3 * 7 * 7, 64, 64], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            layers = [(width, inputs), (width, 9 * width), (4 * width, width)] + [(4 * width, inputs)] * (block == 0)
            for outputs, fan_in in layers:
                sizes += [outputs * fan_in, outputs, outputs]
            inputs = 4 * width
    return [*sizes, 1000 * inputs, 1000]


# Sizes of the keys, and timed repetitions.
WORKLOADS = {
    "small": ([1024], 1000),
    "big": ([2**24], 7),
    "ResNet-50": (resnet50_sizes(), 7),
    "keys": ([4096] * 200, 30),
    "10 x keys": ([4096] * 2000, 15),
    "size": ([2**23], 7),
    "10 x size": ([10 * 2**23], 3),
}


class Kvref:
    def __init__(self, store, devices):
        import kvref

        self.kvref, self.store, self.devices = kvref, kvref.create(store), kvref.devices(devices)
        self.rank, self.workers, self.barrier = self.store.rank, self.store.num_workers, self.store.barrier

    def allocate(self, size):
        return [self.kvref.array(np.ones(size, "float32"), device=device) for device in self.devices]

    def init(self, keys, arrays):
        self.store.init(keys, [replicas[0] for replicas in arrays])

    def write(self, array, values, shift):
        np.add(values, shift, out=array.raw)

    def read(self, array):
        return array.raw

    def pushpull(self, keys, arrays):
        self.store.pushpull(keys, arrays, out=arrays)


class Mxnet:
    def __init__(self, store, devices):
        import mxnet

        self.mxnet, self.store, self.devices = mxnet, mxnet.kv.create(store), devices
        self.rank, self.workers = self.store.rank, self.store.num_workers

    def barrier(self):
        self.mxnet.nd.waitall()
        self.store._barrier()

    def allocate(self, size):
        return [self.mxnet.nd.ones(size, self.mxnet.cpu(index)) for index in range(self.devices)]

    def init(self, keys, arrays):
        self.store.init(keys, [replicas[0] for replicas in arrays])

    def write(self, array, values, shift):
        array[:] = values + shift

    def read(self, array):
        return array.asnumpy()

    def pushpull(self, keys, arrays):
        self.store.pushpull(keys, arrays, out=arrays)
        self.mxnet.nd.waitall()


class Gloo:
    def __init__(self, store, devices):
        import torch

        self.torch, self.barrier = torch, torch.distributed.barrier
        self.rank, self.workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        torch.distributed.init_process_group("gloo", Path(store).as_uri(), rank=self.rank, world_size=self.workers)

    def allocate(self, size):
        return [self.torch.ones(size)]

    def init(self, keys, arrays):
        pass

    def write(self, array, values, shift):
        np.add(values, shift, out=array.numpy())

    def read(self, array):
        return array.numpy()

    def pushpull(self, keys, arrays):
        for work in [self.torch.distributed.all_reduce(replicas[0], async_op=True) for replicas in arrays]:
            work.wait()


def memory_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def restart_peak():
    """Return the memory in use, and make that the peak so far."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory_bytes("VmRSS")


def cpu_seconds():
    """Return the CPU time so far of this process, and of its kvref server if it has one."""
    threads = Path(f"/proc/{os.environ.get('SERVER_PID')}/task").glob("*/schedstat")
    return np.array([time.process_time(), sum(int(path.read_text().split()[0]) for path in threads) / 1e9])


def copy_seconds(size):
    """Return the CPU time that numpy takes to copy so many elements, at the rate of arrays too large for a cache."""
    source, target, seconds = np.ones(2**24, "float32"), np.ones(2**24, "float32"), []
    for _ in range(3):
        start = time.thread_time()
        target[:] = source
        seconds.append(time.thread_time() - start)
    return min(seconds) * size / len(source)


def check(seen, pattern, count, shift):
    for start in range(0, len(seen), BLOCK):
        if not np.array_equal(seen[start : start + BLOCK], pattern[start : start + BLOCK] * count + shift):
            sys.exit(f"a wrong sum, among the elements from {start}")


def measure(contender, first_key, sizes, repetitions):
    keys, arrays = list(range(first_key, first_key + len(sizes))), [contender.allocate(size) for size in sizes]
    ramp = np.resize(np.arange(1021, dtype="float32"), max(sizes) + len(sizes))
    patterns = [ramp[offset : offset + size] for offset, size in enumerate(sizes)]
    devices, seconds, cpu = len(arrays[0]), [], []
    count, before_bytes = contender.workers * devices, restart_peak()
    contender.init(keys, arrays)
    contender.barrier()
    for repetition in range(2 + repetitions):
        for replicas, pattern in zip(arrays, patterns, strict=True):
            for device, array in enumerate(replicas):
                contender.write(array, pattern, 2 ** (contender.rank * devices + device) + repetition)
        cpu_before = cpu_seconds()
        contender.barrier()
        start = time.perf_counter()
        contender.pushpull(keys, arrays)
        seconds.append(time.perf_counter() - start)
        contender.barrier()  # or this worker's checking would take a core from the other's sum
        cpu.append(cpu_seconds() - cpu_before)
        for replicas, pattern in zip(arrays, patterns, strict=True):
            for array in replicas:
                check(contender.read(array), pattern, count, 2**count - 1 + count * repetition)
    extra = (memory_bytes("VmHWM") - before_bytes) / (4 * math.fsum(sizes))
    worker, server = np.median(cpu[2:], axis=0) / copy_seconds(sum(sizes))
    return {
        "ms": 1000 * statistics.median(seconds[2:]),
        "models": extra,
        "worker copies": worker,
        "server copies": server,
    }


def main(result, library, store, devices, *workloads):
    if os.environ.get("KVREF_ROLE") == "server":
        import kvref.cluster

        before_bytes = restart_peak()
        kvref.cluster.serve()
        model_bytes = 4 * sum(sum(WORKLOADS[name][0]) for name in workloads)
        figures = {"server": {"models": (memory_bytes("VmHWM") - before_bytes) / model_bytes}}
    else:
        contender = {"kvref": Kvref, "mxnet": Mxnet, "gloo": Gloo}[library](store, int(devices))
        figures = {name: measure(contender, 10_000 * i, *WORKLOADS[name]) for i, name in enumerate(workloads)}
    Path(result).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
