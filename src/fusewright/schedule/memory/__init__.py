"""In which order the writes may run, and where temporaries live.

`ordering` finds write-after-read hazards and puts effects in epochs. `timeline` gives each value the epochs in which
it may be computed, and spills what fits none. `liveness` says which temporaries may share memory.
"""
