"""The structure of a call, compiled to a function that checks another call against it and reads its leaves."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from tracekern.errors import ArgumentError, TraceError
from tracekern.size_limits import check_rank
from tracekern.tensors import is_tracked
from tracekern.torch_internals import (
    FakeTensor,
    are_transforms_active,
    count_function_modes,
    is_any_autocast_enabled,
    is_deterministic,
    is_forward_mode,
    metadata_guard,
)
from tracekern.trace.uses import Uses
from tracekern.trace.walk import Walk

_MOST_GUARDED = 1024  # sets of metadata, for one signature


class Ambient(NamedTuple):
    """The settings that rarely hold, and that change what a function means."""

    autocast: tuple[torch.dtype | None, ...]
    default_device: torch.device | None
    transformed: bool  # by torch.func
    forward_mode: bool


def ambient() -> Ambient:
    autocast = [torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in ("cpu", "cuda")]
    device = torch.get_default_device() if count_function_modes() else None  # only a mode sets one, and asking is slow
    return Ambient(tuple(autocast), device, are_transforms_active(), is_forward_mode())


def has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def _unusual_address(tensor: torch.Tensor, settings: Ambient) -> Hashable:
    return is_tracked(tensor) if settings.transformed else (tensor.data_ptr() & 15, has_tangent(tensor))


def check_tensor(tensor: torch.Tensor, allowed: tuple[type, ...] = ()) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter, *allowed):
        raise ArgumentError(f"a {type(tensor).__name__} is not a plain tensor: convert it to a torch.Tensor first")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ArgumentError("sparse, nested and quantized tensors are not supported: convert to a dense one first")
    check_rank(tensor.ndim)


class _Metadata:
    """Recognises tensors like an earlier call's by torch's guards, in a quarter of the time that reading them takes."""

    def __init__(self, count: int) -> None:
        self.unknown = ("", *[lambda tensor: False] * count)  # each record is a name, and a guard for each tensor
        self.latest: dict[int, tuple[Any, ...]] = {}  # by the size of one tensor
        self._records: dict[Hashable, tuple[Any, ...]] = {}

    def name(self, size: int, metadata: Hashable, *tensors: torch.Tensor) -> str:
        """A string, which keeps its hash."""
        if len(self._records) >= _MOST_GUARDED:
            self.latest, self._records = {}, {}
        record = self._records.get(metadata)
        if record is None or record is self.latest.get(size):  # its guards were made in another mode, as for inference
            record = self._records[metadata] = (record[0] if record else repr(metadata), *map(metadata_guard, tensors))
        self.latest[size] = record
        return record[0]


_READER = """\
def read(fn, args, kwargs, options):
    try:
        {lines}
        unusual = is_any_autocast_enabled() or are_transforms_active() or count_function_modes() or is_forward_mode()
        settings = ambient() if unusual else None
        if {has_fakes} or (unusual and (settings.transformed or settings.forward_mode)):
            metadata = ({metadata})
            addresses = ({unusual_addresses})
        else:
            addresses = ({addresses})  # first, as only a tensor with storage can be guarded
            [metadata, {guards}] = known.latest.get(size := {size}, known.unknown)
            if not ({guarded}):
                metadata = known.name(size, ({metadata}), {tensors})
        key = (settings, is_grad_enabled(), get_default_dtype(), deterministic(), {statics}options, metadata, addresses)
        return key, [{tensors}], [{floats}]
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError):
        return None
"""
_METADATA = "{0}.shape, {0}.stride(), {0}.dtype, {0}.device, {0}.requires_grad, {0}.is_neg(), {0}.is_conj(), "
_NAMESPACE = {
    "is_any_autocast_enabled": is_any_autocast_enabled,
    "are_transforms_active": are_transforms_active,
    "count_function_modes": count_function_modes,
    "is_forward_mode": is_forward_mode,
    "ambient": ambient,
    "is_grad_enabled": torch.is_grad_enabled,
    "get_default_dtype": torch.get_default_dtype,
    "deterministic": is_deterministic,
    "unusual_address": _unusual_address,
}

type Reading = tuple[tuple[Hashable, ...], list[torch.Tensor], list[float]]


@dataclass(frozen=True, eq=False)
class Signature:
    """`read(fn, args, kwargs, options)` gives a key, tensors and floats, or None for a call of another structure.

    Calls with equal keys differ only in their tensors' contents and in finite floats.
    """

    read: Callable[[Any, Sequence[Any], dict[str, Any], Hashable], Reading | None]
    uses: Uses
    statics: int  # how much of a key a trace depends on, besides the tensors' layouts
    arguments: int  # the tensors are arguments, then captured ones, then hidden ones
    visible: int
    steps: int  # of its walk


def reached(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Walk:
    """A walk over all that the call can reach."""
    uses, known = Uses(), None
    while known != uses.extent:
        known, walk = uses.extent, Walk(uses)
        try:
            walk.call(fn, args, kwargs)
        except RecursionError:
            raise TraceError("the call reaches values that are nested too deeply: pass only what it needs") from None
        uses.add_namespaces(walk.namespaces)
    return walk


def make_signature(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature:
    walk = reached(fn, args, kwargs)
    for tensor in walk.leaves:
        check_tensor(tensor, allowed=(FakeTensor,))
    tensors = walk.tensors + walk.hidden
    # Symbolic floats are taken to be finite.
    statics = [*walk.statics, *(f"{x} - {x} == 0" for x in walk.floats)]
    statics += [f"aliases({', '.join(walk.hidden)})"] * (len(walk.hidden) > 1)
    has_fakes = any(isinstance(x, FakeTensor) for x in walk.leaves)
    source = _READER.format(
        lines="\n        ".join(walk.lines),
        statics="".join(f"{x}, " for x in statics),
        has_fakes=has_fakes,
        metadata="".join(map(_METADATA.format, tensors)),
        addresses="".join(f"{x}.data_ptr() & 15, " for x in tensors),
        unusual_addresses="" if has_fakes else "".join(f"unusual_address({x}, settings), " for x in tensors),
        size=f"{tensors[0]}.numel()" if tensors else 0,
        guards=", ".join(f"like_{x}" for x in tensors),
        guarded=" and ".join(f"like_{x}({x})" for x in tensors) or True,
        tensors=", ".join(tensors),
        floats=", ".join(walk.floats),
    )
    namespace: dict[str, Any] = _NAMESPACE | walk.constants | {"known": _Metadata(len(tensors))}
    exec(compile(source, "<frozen tracekern reader>", "exec"), namespace)
    return Signature(namespace["read"], walk.uses, 4 + len(statics), walk.arguments, len(walk.tensors), len(walk.lines))
