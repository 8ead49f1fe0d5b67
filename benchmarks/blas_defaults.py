"""Each script imports this before NumPy, so that NumPy's BLAS runs as it does for users.

Some containers set these variables, which hold OpenBLAS to the kernels of an older processor.
"""

import os
import sys

if "numpy" not in sys.modules:  # or a process would differ from those that it starts
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
