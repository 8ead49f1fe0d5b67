"""General tools that know nothing of the compiler.

- Data: `dag` (interning, traversal), `tree` (nested arguments), `bounded` and `disk_cache` (caches), `backups`,
  and `records` (immutable classes).
- The process: `locks`, `threads`, `processes` with their `janitor`, and `interpreter` (collector, warnings).
- Between front ends and targets: `guard_program`, and `devices` for CuPy.
- For people: `debug` and `text`.
"""
