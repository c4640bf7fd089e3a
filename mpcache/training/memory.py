"""How much memory cached tokens may take."""

from pathlib import Path

import psutil
import torch

CGROUPS = Path("/sys/fs/cgroup")
SHARE_FOR_TOKENS = 0.75


def token_budget(device: torch.device) -> int:
    free = _free_gpu_memory(device) if device.type == "cuda" else free_host_memory()
    return int(free * SHARE_FOR_TOKENS)


def _free_gpu_memory(device: torch.device) -> int:
    """Return the free GPU memory plus PyTorch's cached blocks, which the driver counts as used."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def free_host_memory() -> int:
    """Return the free memory within the limits of a container or cluster job, which psutil ignores."""
    memory = psutil.Process().memory_info()
    own = memory.rss - getattr(memory, "shared", 0)
    return max(0, min([psutil.virtual_memory().available, *(limit - own for limit in _cgroup_limits())]))


def _cgroup_limits() -> list[int]:
    membership = Path("/proc/self/cgroup")
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # version 2, version 1
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            for file in (CGROUPS / controllers / level / name for level in (own, *own.parents)):
                if file.exists() and (text := file.read_text().strip()).isdigit():
                    limits.append(int(text))
    return limits
