"""Settings that all tests share."""

import os

import torch

# The tests' tensors are small, so more threads only wait for each other.
torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
