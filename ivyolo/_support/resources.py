"""This process's share of the machine's cores and memory."""

import os
import resource
from pathlib import Path

_CGROUP_MEMORY_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def _local_processes() -> int:
    """How many processes ``torchrun`` started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def cores_per_process() -> int:
    """Whatever ``OMP_NUM_THREADS`` says, since torchrun sets that to 1."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // _local_processes())


def free_memory_per_process() -> int:
    """In bytes, within the limits of a container and of ``ulimit -v``."""
    page = os.sysconf("SC_PAGE_SIZE")
    meminfo = Path("/proc/meminfo")
    if not meminfo.exists():  # macOS does not say what is free
        return os.sysconf("SC_PHYS_PAGES") * page // 2 // _local_processes()
    free = int(meminfo.read_text().partition("MemAvailable:")[2].split()[0]) * 1024
    mapped, resident = (int(n) * page for n in Path("/proc/self/statm").read_text().split()[:2])
    for path in map(Path, _CGROUP_MEMORY_LIMITS):
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            free = min(free, int(limit) - resident * _local_processes())
    free //= _local_processes()
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        free = min(free, address_space - mapped)
    return max(0, free)
