"""How many threads the process may really use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from fusewright.errors import SettingError

MOST_THREADS = 1024


def thread_count(root: Path = Path("/")) -> int:
    """`FUSEWRIGHT_NUM_THREADS`, or else the processors that affinity and the cgroup's quota allow."""
    if setting := os.environ.get("FUSEWRIGHT_NUM_THREADS", "").strip():
        if not setting.isdecimal() or not 1 <= int(setting) <= MOST_THREADS:
            raise SettingError(f"FUSEWRIGHT_NUM_THREADS must be a number from 1 to {MOST_THREADS}, not {setting!r}")
        return int(setting)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, MOST_THREADS, *_quotas(root))


def _quotas(root: Path) -> Iterator[int]:
    """The limit, in processors, of this process's cgroup and of each one above it."""
    for entry in _words(root / "proc/self/cgroup") or ["0::/"]:
        _, controllers, path = [*entry.split(":", 2), "", ""][:3]
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
            match _words(folder / "cpu.max") or version_1:
                case [quota, period] if quota.isdecimal() and period.isdecimal() and int(period):
                    yield max(1, math.ceil(int(quota) / int(period)))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, ValueError):
        return []
