"""Every raced program by its name, and the names in each set."""

import other_programs
import programs

PROGRAMS = {each.name: each for each in (*programs.PROGRAMS, *other_programs.PROGRAMS)}
SETS = {"first": [x.name for x in programs.PROGRAMS], "second": [x.name for x in other_programs.PROGRAMS]}
