"""The back ends. Each turns a plan into machine code for one kind of processor, and launches that code.

    target.py   the `Target` protocol, which is all that the rest of the compiler knows of a back end
    lookup.py   from a device's name, or from where a function's arrays are, to its target
    common/     what back ends share: a stage's parameters, binding a plan to sizes, library calls, aliasing checks
    sizing/     size programs, which do the arithmetic of guards and of binding in native code
    cpu/        LLVM, and a thread pool
    cuda/       CUDA C, NVRTC and cuBLAS

To add a back end, make a package here with a class that implements `Target`, and list it in `lookup.py`.
"""
