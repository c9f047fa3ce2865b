"""examples/seismic.py finds most of its lens."""

import seismic


def test_the_inversion_converges(device):
    cells, steps, rounds = (256, 5000, 12) if device == "cuda" else (28, 90, 12)
    assert seismic.invert(cells, steps, rounds, device) < 0.5
