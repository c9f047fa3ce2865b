"""Products that should take no longer with an epilogue than cuBLAS takes without one."""

from dataclasses import replace
from functools import partial

from torch import float16

import products as p
import warpfuse as wf
from products import Product
from table import LEAST_OF_PEER, Cells, Row, Settings, verdict
from timing import race

OWN_KERNEL = "own kernel"


def halved(product: Product) -> Product:
    """The least of epilogues, which is enough to keep a product from cuBLASLt."""
    return replace(
        product,
        ours=lambda *arrays: product.ours(*arrays) * 0.5,
        theirs=lambda *arrays: product.theirs(*arrays) * 0.5,
    )


def measure(
    product: Product, target: float | None, most_bytes: float | None, settings: Settings
) -> Cells:
    inputs = product.inputs(settings)
    contenders = product.contenders(inputs, settings)
    if "eager" in settings.peers:
        contenders |= {name: partial(peer, *inputs) for name, peer in product.other_peers.items()}
    peers = [name for name in contenders if name != "warpfuse"]
    product.check(inputs, contenders["warpfuse"]())
    report = wf.jit(product.ours).explain(*inputs)
    families = [step.family for step in report.steps]
    if families == ["library"]:
        contenders[OWN_KERNEL] = partial(wf.jit(halved(product).ours), *inputs)
        halved(product).check(inputs, contenders[OWN_KERNEL]())
    seconds = race(contenders, settings.timer)

    flops = 2 * product.count * inputs[0].numel() * len(inputs[1])
    rates = {name: f"{flops / time / 1e12:.0f}" for name, time in seconds.items()}
    cells = {
        "Steps": " ".join(families),
        "Workspace, MB": f"{report.workspace_bytes / 1e6:.0f}",
        "µs": f"{seconds['warpfuse'] * 1e6:.0f}",
        "TFLOP/s": rates["warpfuse"],
        "Own kernel": rates.get(OWN_KERNEL, ""),
    }
    if not peers:
        return cells
    of_peer = min(seconds[peer] for peer in peers) / seconds["warpfuse"]
    cells |= {peer.title(): rates[peer] for peer in settings.peers}
    cells |= {"QuACK": rates.get("QuACK", "")} if "QuACK" in settings.libraries else {}
    cells |= {"cuBLASLt epilogue": rates.get("cuBLASLt", ""), "× peer": f"{of_peer:.3f}"}
    if target is not None:
        fits = most_bytes is None or report.workspace_bytes < most_bytes
        limit = f", under {most_bytes / 1e6:.0f} MB" if most_bytes else ""
        cells |= {"Target": f"{target:.2f}{limit}", "Holds": verdict(of_peer >= target and fits)}
    return cells


def row(product: Product, target: float | None = None, most_bytes: float | None = None) -> Row:
    job = partial(measure, product, target, most_bytes)
    return Row(product.name, job, product)


ROWS = [
    row(p.plain(2048, 2048, 2048), LEAST_OF_PEER),
    row(p.plain(8192, 8192, 8192), LEAST_OF_PEER),
    row(p.plain(8192, 4096, 14336), LEAST_OF_PEER),
    row(p.plain(16, 28672, 4096), LEAST_OF_PEER),
    row(p.swiglu(8192, 14336, 4096), 1.05),
    row(p.swiglu(32768, 2816, 1024), 1.15),
    row(p.bias_gelu(32768, 3072, 768), 1.10),
    row(p.nearest_centroid(262144, 4096, 128), 2.5),
    row(p.cross_entropy(8192, 128256, 2048), 1.10, most_bytes=100e6),
    # Other shapes, types and formulas, which show whether the speed above is general.
    row(p.bias_gelu(32768, 3072, 768, "erf")),
    row(p.bias_gelu(5000, 5120, 1280, dtype=float16)),
    row(p.residual(8192, 4096, 4096)),
    row(p.residual(16, 4096, 14336)),
    row(p.swiglu(16, 14336, 4096)),
    row(p.nearest_centroid(100000, 1000, 96)),
    row(p.capped_cross_entropy(8192, 50257, 768)),
]
