"""Measures the CPU time that a fully augmented 128³ patch takes in the loader, with the work there and on the device.

python benchmarks/loader.py [--patches 40]

The time includes the copy into shared memory with which a worker hands a patch over, and a further copy that stands
for pinning it.
"""

import argparse
import time

import numpy as np
import torch

import medtrain
from medtrain.config.schema import ANATOMICAL_AXES
from medtrain.patches.patch import PatchSource

SCAN, PATCH = (320, 320, 256), (128, 128, 128)


def in_the_loader(augment, source, seed):
    np.random.seed(seed)
    image, label = source.cut()
    sample = augment({"image": image, "label": label, "source": source})
    return sample["image"], sample["label"]


def on_the_device(augment, source, seed):
    patch = augment.draw(source, np.random.default_rng(seed))
    return patch.image, patch.label


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--patches", type=int, default=40)
    patches = parser.parse_args().patches
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    image, label = random.standard_normal((1, *SCAN), dtype=np.float32), random.integers(4, size=SCAN, dtype=np.uint8)
    corners = random.integers(np.subtract(SCAN, PATCH), size=(patches, 3))
    augment = medtrain.Augment(mirror_axes=ANATOMICAL_AXES)
    # Like torch's pinned memory, this is allocated once and used again.
    pinned = torch.ones(image.nbytes, dtype=torch.uint8)
    for way in (in_the_loader, on_the_device):
        started, megabytes = time.process_time(), 0
        for seed, corner in enumerate(corners):
            for tensor in way(augment, PatchSource(image, label, corner, PATCH, (1, 1, 1)), seed):
                pinned[: tensor.nbytes].copy_(tensor.share_memory_().view(-1).view(torch.uint8))
                megabytes += tensor.nbytes / 1e6
        seconds = (time.process_time() - started) / patches
        print(f"{way.__name__.replace('_', ' ')}: {seconds:.3f} CPU-seconds and {megabytes / patches:.0f} MB a patch")


if __name__ == "__main__":
    main()
