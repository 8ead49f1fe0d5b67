from dataclasses import replace

import pytest

from fusewright.cpu import target

HOST = target.host()
TARGETS = {f"{bits}-bit": replace(HOST, vector_bits=bits) for bits in (128, 256, 512)}
if HOST.is_x86:
    TARGETS["128-bit"] = replace(target.SSE, triple=HOST.triple)  # also without FMA and masked access


@pytest.fixture(autouse=True)
def verify_every_graph(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_DEBUG", "verify")


@pytest.fixture(params=TARGETS)
def each_width(request, monkeypatch):
    """Generate code for each vector width. LLVM splits what the host lacks."""
    monkeypatch.setattr(target, "host", lambda: TARGETS[request.param])
    return request.param
