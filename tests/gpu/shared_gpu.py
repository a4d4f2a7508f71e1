"""`python -m medtrain`, with any number of NCCL ranks on one GPU.

NCCL refuses two ranks on a GPU of one host. Told that each process is a host of its own, it joins them over loopback.
"""

import os

import torch

from medtrain.cli import main

os.environ["NCCL_HOSTID"] = str(os.getpid())
# idist.spawn gives rank N device N.
set_device = torch.cuda.set_device
torch.cuda.set_device = lambda _: set_device(0)

if __name__ == "__main__":
    if "RANK" not in os.environ:
        # Only the spawning parent is misled. Each rank sees the one GPU, as a task does that SLURM has confined.
        torch.cuda.device_count = lambda: 8
    main()
