"""Runs a traced body in PyTorch: mapped over all the tiles of one size at once, or step by step in a loop."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, fx

from tracekern.tiles.indexing import put_arguments
from tracekern.tiles.primitives import TILINGS

type Program = Callable[..., Sequence[Tensor]]


def run_tiles(
    compiled: Callable[[fx.GraphModule], Program],
    firsts: Sequence[Tensor],
    captured: Sequence[Tensor],
    numbers: Sequence[Any],
    sizes: Sequence[int],
    key: int,
) -> list[Tensor]:
    tiling = TILINGS[key]
    program = compiled(tiling.body)
    device = tiling.body.graph.output_node().all_input_nodes[0].meta["val"].device
    positions = [torch.arange(size, device=device) for size in sizes]
    if tiling.is_loop:
        for index in positions[0].split(tiling.axes[0].block):
            firsts = program(index, *firsts, *captured, *numbers)
        return [x.clone(memory_format=torch.contiguous_format) for x in firsts]

    def mapped(*indices: Tensor) -> Sequence[Tensor]:
        return program(*indices, *captured, *numbers)

    dims, rank = [axis.dim for axis in tiling.axes], len(sizes)
    for position in reversed(range(rank)):
        mapped = torch.vmap(mapped, tuple(0 if each == position else None for each in range(rank)))
    groups = [_by_size(each, axis.block) for each, axis in zip(positions, tiling.axes)]
    corners = [tiling.grouped(mapped(*indices)) for indices in product(*groups)]
    bases, results = iter(firsts), []
    for targets, pieces in zip(tiling.scatters, zip(*corners)):
        if targets is None:
            blocks = [_merged(block, dims) for (block,) in pieces]
            for dim, group in zip(reversed(dims), reversed(groups)):
                blocks = [torch.cat(blocks[i : i + len(group)], dim) for i in range(0, len(blocks), len(group))]
            results.append(blocks[0].contiguous())
        else:
            results.append(next(bases))
            for operands in pieces:
                results[-1] = results[-1].index_put(*put_arguments(results[-1], targets, operands), accumulate=True)
    return results


def _by_size(positions: Tensor, block: int) -> list[Tensor]:
    """The full tiles' indices, one in each row, and the edge tile's if there is one."""
    end = len(positions) // block * block
    return [positions[:end].view(-1, block), positions[None, end:]][: 1 + (end < len(positions))]


def _merged(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Merges each leading dim of `x`, which counts tiles, into its dim of the block."""
    for leading, dim in reversed(list(enumerate(dims))):
        x = x.movedim(leading, leading + dim).flatten(leading + dim, leading + dim + 1)
    return x
