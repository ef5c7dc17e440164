"""Processes that start quickly, for work that may ruin its CUDA context."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def new_worker():
    """It is forked from a server that has imported PyTorch. Importing CuTe there would start CUDA, and spoil forks."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tracekern"])
    return ProcessPoolExecutor(1, context)
