"""examples/lu.py passes HPL's test with emulated updates, and fails it with too few bits."""

import lu
from gradient_checks import KERNELS, on


@on(*KERNELS)
def test_the_residual(device, monkeypatch):
    size, block, bits = (16384, 8192, None) if device == "cuda" else (96, 48, 53)
    a, b = lu.random_system(size, device)
    updated, ran = lu.updated, set()

    def profiled(*arguments, out):
        ran.update(step.precision for step in updated.profile(*arguments).steps if not step.skipped)
        updated(*arguments, out=out)

    with monkeypatch.context() as patch:
        patch.setattr(lu, "updated", profiled)
        assert lu.hpl_residual(a, lu.solve(a, b, block, bits), b) < lu.HPL_LIMIT
    assert "53 bits, from int8 residues" in ran
    assert lu.hpl_residual(a, lu.solve(a, b, block, 14), b) > lu.HPL_LIMIT
