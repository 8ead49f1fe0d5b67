"""How a program describes an arena for ONNX Runtime's sessions to share. It is accepted, and has no effect.

A run takes one arena, whose size is planned, from a pool that the whole process shares anyway.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU = CPU_OUTPUT = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    def __init__(self, *settings: object) -> None:
        self.settings = settings


def create_and_register_allocator(memory: OrtMemoryInfo, arena: OrtArenaCfg | None, /) -> None:
    """There is nothing to register."""
