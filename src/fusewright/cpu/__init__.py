"""The CPU back end: explicit vectors, LLVM text, a thread pool and the native entry point."""
