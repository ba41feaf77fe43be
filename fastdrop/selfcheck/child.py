"""The process that `backends.proof` starts for one check."""

import json
import sys

import torch

from fastdrop.backends import proof
from fastdrop.selfcheck import families


def main(job: str) -> None:
    """What fails before the check starts, as on a GPU that is full or in exclusive mode, gives no verdict."""
    name, dtype, index, identity = json.loads(job)
    family, device = families.ON_GPU[name], torch.device("cuda", index)
    if proof.identity(device) != identity:
        sys.exit("CUDA_VISIBLE_DEVICES, the import path or a package has changed since the program started")
    torch.cuda.set_device(device)
    torch.set_num_threads(1)
    torch.backends.cudnn.enabled = False  # slow to load, and no fault of its own is a fault of these kernels
    torch.mm(*torch.ones(2, 8, 8, device=device)).cpu()  # starts cuBLAS, which has many names for a lack of memory
    print(proof.STARTED, flush=True)
    print(proof.ANSWER + json.dumps(family.check(device, dtype and getattr(torch, dtype))), flush=True)
