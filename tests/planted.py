"""Checks with a known outcome, for a child process to import."""

import os

import torch


def passes(device, dtype):
    print("noise", end="")
    torch.manual_seed(5)
    torch.rand(2**20, device=device).cpu()


def crashes(device, dtype):
    os.abort()


def is_killed(device, dtype):
    os.kill(os.getpid(), 9)


def lacks_memory(device, dtype):
    torch.empty(2**50, device=device)
