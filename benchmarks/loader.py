"""Measures the CPU time that a loader's worker takes for a fully augmented 128³ patch.

python benchmarks/loader.py [--patches 40]

A worker either streams the box that the device will warp, or calls `Augment` itself, as it does inside a `Compose`. The
time includes the copy into shared memory with which it hands a patch over, and a further copy that stands for pinning.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import medtrain
from medtrain.config.schema import ANATOMICAL_AXES
from medtrain.patches.cache_entry import CachedCase
from medtrain.patches.sampling import PatchSampler

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from plans import small_plan

SCAN, PATCH = (320, 320, 256), (128, 128, 128)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--patches", type=int, default=40)
    patches = parser.parse_args().patches
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    image, label = random.standard_normal((1, *SCAN), dtype=np.float32), random.integers(3, size=SCAN, dtype=np.uint8)
    case, plan = CachedCase(image, label, {}, None), small_plan(patch_size=PATCH, batch_size=1)
    augment = medtrain.Augment(mirror_axes=ANATOMICAL_AXES)
    # Like torch's pinned memory, this is allocated once and used again.
    pinned = torch.ones(image.nbytes, dtype=torch.uint8)
    for way, transform in (("streamed", augment), ("augmented in the loader", augment.__call__)):
        sampler = PatchSampler(["case"], [case], plan, transform, seed=0, slots=[0])
        started, megabytes = time.process_time(), 0
        for step in range(1, patches + 1):
            for tensor in filter(torch.numel, tree_leaves(sampler[step])):
                pinned[: tensor.nbytes].copy_(tensor.share_memory_().reshape(-1).view(torch.uint8))
                megabytes += tensor.nbytes / 1e6
        seconds = (time.process_time() - started) / patches
        print(f"{way}: {seconds:.3f} CPU-seconds and {megabytes / patches:.0f} MB a patch")


if __name__ == "__main__":
    main()
