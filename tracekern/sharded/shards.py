"""Checks where the operands of a scan lie on their mesh, and takes this rank's part of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tracekern.errors import ArgumentError, UnsupportedError
from tracekern.jitted import jit
from tracekern.operands import flatten_like, prepare
from tracekern.sharded.captured import Captured, is_replicated, stand_in
from tracekern.sharded.collective import ToLocal, from_local
from tracekern.tensors import tensors_in
from tracekern.torch_internals import pytree


class Arguments(NamedTuple):
    """Those of `prepare`."""

    combine: Any
    xs: Any
    dim: int
    init: Any
    reset: Any = None
    element_ndim: Any = 0


@jit
def _survey(*arguments: Any) -> tuple[tuple[int, ...], int, list[int]]:
    """The scan's shape and dim, and the rank of each leaf's elements."""
    operands = prepare(*arguments)
    return tuple(operands.shape), operands.dim, [x.ndim - len(operands.shape) for x in operands.leaves]


class Shards:
    """`local` is the same call on this rank's part. A plain tensor counts as replicated."""

    def __init__(self, whole: Arguments) -> None:
        captured = Captured(whole.combine)
        self.mesh = _mesh_of(tensors_in(whole[1:]), captured.tensors)
        # Checked on the whole shapes, a wrong argument raises on every rank, and before any collective.
        stand_ins = Arguments(captured.for_checks, *pytree.tree_map_only(Tensor, stand_in, whole[1:]))
        self.shape, self.dim, element_ndims = _survey(*stand_ins)

        leaves, structure = pytree.tree_flatten(whole.xs)
        inits = [] if whole.init is None else flatten_like(structure, whole.init, "init")
        dims = range(len(self.shape))
        operands = [
            (x, _aligned(x, outer, element_ndim))
            for each, outer in ((leaves, dims), (inits, [d for d in dims if d != self.dim]))
            for x, element_ndim in zip(each, element_ndims)
        ] + [(whole.reset, _aligned(whole.reset, dims, 0))]
        # The scan's dim that each of the mesh's dims shards.
        self.sharded = [self._sharded_by(mesh_dim, operands) for mesh_dim in range(self.mesh.ndim)]
        if self.sharded.count(self.dim) > 1:
            raise UnsupportedError(f"dim {self.dim} is sharded over several dims of the mesh: use a flat mesh for it")

        self.tensors: list[Tensor] = []  # the local ones that need gradients
        *parts, reset = (self._part(x, dims) if isinstance(x, Tensor) else x for x, dims in operands)
        self.local = whole._replace(
            xs=structure.unflatten(parts[: len(leaves)]),
            init=structure.unflatten(parts[len(leaves) :]) if inits else None,
            reset=reset,
        )
        if captured.tensors:
            steps = [self._one_step(x, dims) if isinstance(x, Tensor) else x for x, dims in operands[: len(leaves)]]
            probe = stand_ins._replace(xs=structure.unflatten(steps), reset=None)
            self.local = self.local._replace(combine=captured.replaced(self._captured_part, *probe[1:]))
            self._check_captured_fit()

    def _one_step(self, x: Tensor, dims: Sequence[int | None]) -> Tensor:
        return stand_in(x, [1 if dim == self.dim else size for size, dim in zip(x.shape, dims)])

    def _captured_part(self, x: Tensor) -> Tensor:
        if isinstance(x, DTensor) and not (is_replicated(x) and x.device_mesh == self.mesh):
            raise UnsupportedError(
                f"the combine captures a DTensor placed as {x.placements} on {x.device_mesh}, but only a replicated "
                "one on the operands' mesh will do: make it a leaf of xs that the combine passes on, or redistribute it"
            )
        return self._to_local(x)

    def _check_captured_fit(self) -> None:
        try:
            _survey(*self.local)
        except ArgumentError:
            raise UnsupportedError(
                "the combine captures a tensor that varies along a sharded dim: "
                "make it a leaf of xs that the combine passes on"
            ) from None

    def _sharded_by(self, mesh_dim: int, operands: Sequence[tuple[Any, Sequence[int | None]]]) -> int | None:
        found = set()
        for x, dims in operands:
            if not isinstance(x, DTensor) or (placement := x.placements[mesh_dim]).is_replicate():
                continue
            if type(placement) is not Shard:
                raise UnsupportedError(f"a scan takes Shard and Replicate, not {placement!r}: redistribute it first")
            if (dim := dims[placement.dim]) is None or x.shape[placement.dim] != self.shape[dim]:
                why = "lies within an element" if dim is None else "is broadcast"
                raise UnsupportedError(f"a DTensor is sharded along its dim {placement.dim}, which {why}: replicate it")
            found.add(dim)
        if len(found) > 1:
            raise UnsupportedError(
                f"dim {mesh_dim} of the mesh shards the scan's dims {sorted(found)} in different operands: "
                "redistribute them to one placement"
            )
        return found.pop() if found else None

    def _part(self, x: Tensor, dims: Sequence[int | None]) -> Tensor:
        local = self._to_local(x)
        placements = x.placements if isinstance(x, DTensor) else [Replicate()] * self.mesh.ndim
        for own, dim in enumerate(dims):
            if dim is None or x.shape[own] != self.shape[dim]:
                continue
            along = [placement.is_shard() for placement, sharded in zip(placements, self.sharded) if sharded == dim]
            span = self._span(dim)
            if not any(along):
                local = local.narrow(own, span.start, len(span)) if along else local
            elif not all(along):
                raise UnsupportedError(f"dim {dim} is sharded in different ways: redistribute the operands alike")
            elif local.shape[own] != len(span):
                raise ArgumentError(
                    f"this rank's shard has size {local.shape[own]} along dim {own}, where a DTensor of shape "
                    f"{tuple(x.shape)} has {len(span)}: shards must be cut as by `torch.chunk`"
                )
        return local

    def _span(self, dim: int) -> range:
        """This rank's positions along one of the scan's dims."""
        span = range(self.shape[dim])
        for mesh_dim in (i for i, sharded in enumerate(self.sharded) if sharded == dim):
            span = chunk(span, self.mesh.size(mesh_dim), self.mesh.get_local_rank(mesh_dim))
        return span

    def _to_local(self, x: Tensor) -> Tensor:
        """Where the work is shared out and `x` is not, each rank finds only a part of its gradient."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x.to_local() if isinstance(x, DTensor) else x
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim)
        placements = [
            Partial() if placement.is_replicate() and dim is not None else placement
            for placement, dim in zip(x.placements, self.sharded)
        ]
        self.tensors.append(ToLocal.apply(x, placements))
        return self.tensors[-1]

    def joined(self, local: Tensor, dims: Sequence[int | None]) -> DTensor:
        """The whole of a result. `dims` has the scan's dim behind each of its first dims, or None for a size of 1."""
        shape = [1 if dim is None else self.shape[dim] for dim in dims] + list(local.shape[len(dims) :])
        placements: list[Placement] = [
            Shard(dims.index(dim)) if dim is not None and dim in dims else Replicate() for dim in self.sharded
        ]
        return from_local(local, self.mesh, placements, shape)


def _mesh_of(operands: Sequence[Tensor], captured: Sequence[Tensor]) -> DeviceMesh:
    ours, theirs = ({x.device_mesh for x in each if isinstance(x, DTensor)} for each in (operands, captured))
    if not (meshes := ours or theirs):
        raise ArgumentError("only xs, init, reset and what the combine captures can be DTensors")
    mesh, *others = meshes
    if others:
        raise ArgumentError(f"the DTensors are on different meshes, {' and '.join(sorted(map(str, meshes)))}")
    if mesh.get_coordinate() is None:
        raise ArgumentError("this rank is not in the DTensors' mesh: call the scan only on ranks that are")
    return mesh


def chunk(span: range, ranks: int, rank: int) -> range:
    """DTensor's cut: equal shards, then at most one that is shorter, then empty ones."""
    size = -(-len(span) // ranks)
    return span[rank * size : (rank + 1) * size] or range(0)


def _aligned(x: Any, dims: Sequence[int], element_ndim: int) -> list[int | None]:
    """For each dim of `x`, the one of `dims` that it broadcasts to, or None if it lies within an element."""
    padded = [*dims, *[None] * element_ndim]
    return padded[len(padded) - x.ndim :] if isinstance(x, Tensor) else []
