"""Seeded random programs, held to NumPy bit for bit. Set RANDOM_PROGRAMS=first:last for a long run."""

import os

import pytest
from oracle import agrees
from random_programs import RandomProgram

import fusewright as fw

FIRST, LAST = map(int, os.environ.get("RANDOM_PROGRAMS", "0:120").split(":"))


@pytest.mark.parametrize("number", range(FIRST, LAST))
def test_random_program(number, each_width):
    program = RandomProgram(f"{number} {each_width}")
    print(program.source)
    jitted = fw.jit(program.function)
    for arguments in (program.first_arguments, program.arguments(), program.arguments()):
        if program.fits(arguments):
            agrees(jitted, *arguments)
