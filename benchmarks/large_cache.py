"""A feature cache larger than the memory: the same training with the cache and without it.

Run it under a memory limit below the cache's size, such as `srun --mem=2G`. From the repository's root:

    python -m benchmarks.large_cache [--gib N] [--folder SCRATCH]
"""

import argparse
import os
import resource
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

from benchmarks.scaling import unmapped_mib
from launcher.train import Frozen, Trainer

TOKENS, WIDTH = 64, 768  # per-token features, as of a frozen trunk: 192 KiB a sample


class Texts(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        ids = torch.randint(1000, (TOKENS,), generator=torch.Generator().manual_seed(index))
        return {"ids": ids, "label": ids[0] % 4}


def fit(samples, cache, folder):
    torch.manual_seed(0)
    trunk, head = nn.Embedding(1000, WIDTH), nn.Linear(WIDTH, 4)
    marks, held = [time.perf_counter()], []

    def loss(head, batch):
        return nn.functional.cross_entropy(head(batch["tokens"][:, 0]), batch["label"], reduction="none")

    def lap(row):
        marks.append(time.perf_counter())
        held.append(unmapped_mib(os.getpid()))

    with tempfile.TemporaryDirectory(dir=folder) as run:
        optimizer, encoders = torch.optim.AdamW(head.parameters()), {"tokens": Frozen(trunk, "ids")}
        options = {"encoders": encoders, "precision": "full", "cache": cache, "workers": 0, "dir": run}
        Trainer(head, optimizer, loss, 128, **options).fit(Texts(samples), 3, on_epoch=lap)
        stored = sum(file.stat().st_size for file in Path(run).rglob("*.rows")) / 2**30
    epochs = " ".join(f"{end - start:.1f}" for start, end in pairwise(marks))
    print(f"{stored:.1f} GiB cached: epochs of {epochs} s, at most {max(held):,.0f} MiB unmapped after each")
    return head.weight.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gib", type=float, default=6, help="the cache's size")
    parser.add_argument("--folder", help="on a disk, and not in memory as /tmp may be")
    options = parser.parse_args()
    samples = int(options.gib * 2**30 / (TOKENS * WIDTH * 4))
    cached = fit(samples, "auto", options.folder)
    print(f"read from the disk: {resource.getrusage(resource.RUSAGE_SELF).ru_inblock / 2**21:.1f} GiB")
    live = fit(samples, False, options.folder)
    print(f"largest difference between their weights: {(cached - live).abs().max():.1g}")


if __name__ == "__main__":
    main()
