"""k-means on the 8×8 patches of a photograph, which learns a codebook for compressing it.

    python examples/kmeans.py [photograph] [--clusters 256]

The default photograph is scikit-image's coffee cup (CC0, by Rachel Michetti, courtesy of Pikolo
Espresso Bar). PyTorch only holds the arrays.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from skimage.color import gray2rgb
from skimage.data import coffee
from skimage.io import imread
from skimage.util import img_as_float32, view_as_windows

import warpfuse as wf


@wf.jit
def nearest(x: Any, centroids: Any) -> Any:
    """Except on a B200, the table of distances is never stored."""
    norms = wf.sum(wf.square(wf.astype(centroids, wf.float32)), axis=1)
    return wf.argmin(norms - 2 * (x @ centroids.mT), axis=1)


@wf.jit
def update(x: Any, centroids: Any, labels: Any) -> Any:
    """Each cluster's mean, and the old centroids' error. An empty cluster stays where it is."""
    points, old = wf.astype(x, wf.float32), wf.astype(centroids, wf.float32)
    sums = wf.zeros_like(old).at[labels].add(points)
    counts = wf.zeros(old.shape[0], dtype=wf.float32).at[labels].add(1)[:, None]
    means = wf.where(counts > 0, sums / counts, old)
    return wf.astype(means, x.dtype), wf.mean(wf.square(points - old[labels]))


def kmeans(x: Any, centroids: Any, rounds: int = 100) -> Iterator[tuple[Any, float]]:
    """Each round's labels and mean squared error, until that falls by less than 0.1%."""
    last = float("inf")
    for _ in range(rounds):
        labels = nearest(x, centroids)
        centroids, error = update(x, centroids, labels)
        yield labels, float(error)
        if float(error) >= 0.999 * last:
            return
        last = float(error)


def patches(photograph: Any, stride: int) -> Any:
    """A row for each patch. Values around zero make the most of float16."""
    rgb = gray2rgb(photograph) if photograph.ndim == 2 else photograph[..., :3]
    windows = view_as_windows(img_as_float32(rgb) - 0.5, (8, 8, 3), stride)
    return torch.tensor(windows.reshape(-1, 8 * 8 * 3), dtype=torch.float16)


def main() -> None:
    parser = argparse.ArgumentParser(description="Clusters the patches of a photograph.")
    parser.add_argument("photograph", nargs="?", type=argparse.FileType("rb"))
    parser.add_argument("--clusters", type=int, default=256)
    arguments = parser.parse_args()

    photograph = imread(arguments.photograph) if arguments.photograph else coffee()
    # Every patch on a GPU; on the CPU, only those that do not overlap.
    device, stride = ("cuda", 1) if torch.cuda.is_available() else ("cpu", 8)
    x = patches(photograph, stride).to(device)
    if not 1 <= arguments.clusters <= len(x):
        parser.error(f"--clusters must be from 1 to {len(x)}, the number of patches")
    centroids = x[torch.randperm(len(x), generator=torch.manual_seed(0))[: arguments.clusters]]
    print(nearest.explain(x, centroids))
    for number, (_, error) in enumerate(kmeans(x, centroids), 1):
        print(f"round {number}: {len(x)} patches, RMS error {255 * error**0.5:.2f} of 255")


if __name__ == "__main__":
    main()
