"""Records a function's CUDA kernels once, and then launches them all with one call.

A step of a task or a memory is many tiny kernels, and launching them from Python takes many times
as long as running them. This is the only file of the backend that calls CUDA.
"""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

_Result = TypeVar("_Result")

exclusively = threading.RLock()
"""Held from a replay of `captured` until its results are copied, as others overwrite them."""

# Each graph takes over the memory pool of the last, which torch would otherwise keep reserved.
_latest: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


def captured(
    play: Callable[[], _Result], device: torch.device, generators: Sequence[torch.Generator]
) -> Callable[[], _Result]:
    """`play` as a graph, which gives the same tensors at each replay. It runs twice on the way."""
    if device.type != "cuda":  # a rehearsal
        play()
        return play
    with exclusively, torch.cuda.device(device):
        stream, graphs = _shared(device)
        # Libraries set themselves up now. An operator that waits is refused here too, as it would
        # spoil a capture. Only autograd would need this to be a side stream, and a tape has none.
        with _waits_refused():
            play()
        graph, other = torch.cuda.CUDAGraph(), next(iter(graphs), None)
        for generator in generators:
            graph.register_generator_state(generator)
        pool = None if other is None else other.pool()
        # If a capture fails, `torch.cuda.graph` does not go back to the caller's stream.
        with (
            _without_collection(),
            torch.cuda.stream(stream),
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            result = play()
        graphs.add(graph)
        torch.cuda.synchronize()  # beginning a capture set the generators' seeds on that stream

    def replay() -> _Result:
        graph.replay()
        return result

    return replay


@cache
def _shared(device: torch.device) -> tuple[torch.cuda.Stream, WeakSet[torch.cuda.CUDAGraph]]:
    """The live graphs share one pool, and a stream that runs nothing outside a capture.

    They then take the memory of the largest, and not the sum. cuBLAS's workspace for the stream
    also lies in that pool. It must: torch frees it with any one graph, though others still use it.
    """
    return torch.cuda.Stream(device, priority=-1), WeakSet()


@contextmanager
def _waits_refused() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _without_collection() -> Iterator[None]:
    """To free an old graph in the middle of a capture would spoil it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def recorded(function: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    """`function` must have run before, and must read no value on the host."""
    with torch.inference_mode(False):
        device, given = example.device, example.clone()
    stream, previous = _latest.get(device) or (torch.cuda.Stream(device), None)
    graph = torch.cuda.CUDAGraph()
    # Unlike `torch.cuda.graph`, this never waits for the device.
    with _without_collection(), torch.cuda.device(device), torch.cuda.stream(stream):
        pool = None if previous is None else previous.pool()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = function(given)
        finally:
            graph.capture_end()
    _latest[device] = stream, graph

    def replay(vector: Tensor) -> Tensor:
        given.copy_(vector)
        graph.replay()
        return result.clone()

    return replay
