"""Five ways in which plain PyTorch, ignite and MONAI go wrong on several replicas. No medtrain is used here.

python tutorials/stock_failures.py
"""

import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from monai.data import CacheDataset, MetaTensor
from monai.engines import SupervisedTrainer
from monai.handlers import CheckpointSaver
from monai.inferers import sliding_window_inference
from monai.networks.nets import DynUNet
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Double(torch.autograd.Function):
    """Stands for any custom autograd function, such as SyncBatchNorm's."""

    @staticmethod
    def forward(ctx, values):
        return values * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def in_place_activation_on_a_meta_tensor():
    features = nn.Conv3d(1, 1, 1)(MetaTensor(torch.rand(1, 1, 2, 2, 2)))
    try:
        nn.ReLU(inplace=True)(Double.apply(features))
    except RuntimeError as error:
        return f"fails: {str(error).partition('.')[0]}"
    return "works"


def deep_supervision_in_threads():
    """DataParallel runs shallow copies in threads, and all copies of a DynUNet share one list of heads."""
    network = DynUNet(3, 1, 2, [3, 3, 3], [1, 2, 2], [2, 2], filters=[2, 2, 2], deep_supervision=True)
    images, outputs = torch.rand(2, 1, 1, 8, 8, 8), {}
    alone = [network(image) for image in images]
    both_have_heads = threading.Barrier(2)

    def keep_pace(*_):
        both_have_heads.wait()

    network.output_block.register_forward_pre_hook(keep_pace)
    threads = [threading.Thread(target=lambda i=i: outputs.update({i: network(images[i])})) for i in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    right = all(torch.allclose(outputs[i], alone[i], atol=1e-5) for i in (0, 1))
    return "works" if right else "fails: one replica returned the other's auxiliary head, with no error"


def token_written_into_the_input():
    cache = CacheDataset([{"image": torch.ones(1, 1, 4, 4, 4)}], transform=None, copy_cache=False, progress=False)
    sliding_window_inference(cache[0]["image"], (2, 2, 2), 1, lambda window: window.fill_(7))
    return "works" if cache[0]["image"].max() == 1 else "fails: the cached volume now holds the token, with no error"


def saver_on_rank_zero(rank, folder):
    network = DistributedDataParallel(nn.Linear(1, 1))
    handlers = [CheckpointSaver(folder, {"net": network}, save_interval=1)] if rank == 0 else []
    batches = [{"image": torch.ones(1, 1), "label": torch.ones(1, 1)}] * 2
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    SupervisedTrainer("cpu", 1, batches, network, optimizer, nn.MSELoss(), train_handlers=handlers).run()
    return "works"


class ScaledByBuffer(nn.Module):
    """Its backward pass needs a buffer, as spectral norm's does. Here the buffer differs by rank."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, new_scale=None):
        if new_scale is not None:
            self.scale.fill_(new_scale)
        return self.weight * self.scale


def two_forwards_before_one_backward(rank, folder):
    network = DistributedDataParallel(ScaledByBuffer())
    # Before the second forward, DDP overwrites the buffer that the first one saved for its backward pass.
    (network(1.0 + rank) + network(None)).backward()
    gradient = network.module.weight.grad.item()
    return "works" if gradient == 3 else f"fails: the gradient is {gradient:g} in place of 3, with no error"


def join_and_run(rank, scenario, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    dist.barrier()
    Path(folder, "joined").touch()
    Path(folder, f"outcome-{rank}").write_text(scenario(rank, folder))
    dist.barrier()


def on_two_ranks(scenario, patience=10):
    with tempfile.TemporaryDirectory() as folder:
        job = mp.start_processes(join_and_run, (scenario, folder), nprocs=2, join=False, start_method="fork")
        try:
            while not job.join(0.1):
                joined = Path(folder, "joined")
                if joined.exists() and time.time() - joined.stat().st_mtime > patience:
                    return f"fails: it hangs; nothing was printed for {patience} s"
        finally:
            for process in job.processes:
                process.kill()
        return Path(folder, "outcome-0").read_text()


if __name__ == "__main__":
    torch.set_num_threads(1)
    outcomes = {"D": on_two_ranks(saver_on_rank_zero), "E": on_two_ranks(two_forwards_before_one_backward)}
    outcomes["A"] = in_place_activation_on_a_meta_tensor()
    outcomes["B"] = deep_supervision_in_threads()
    outcomes["C"] = token_written_into_the_input()
    for letter, outcome in sorted(outcomes.items()):
        print(letter, outcome)
