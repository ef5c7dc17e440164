"""What a user can pin of a plan."""

from dataclasses import dataclass
from typing import Literal, get_args

from tracekern.errors import ArgumentError

type Kind = Literal["persistent", "looped", "split"]
KINDS = get_args(Kind.__value__)


@dataclass(frozen=True)
class Schedule:
    """Overrides for every kernel of a call. A field left at None follows the default rule.

    kind:     how a scan or reduction crosses tiles: its axis fits one ("persistent"), one block walks them
              ("looped"), or each has a block of its own ("split").
    tile:     a tile's length along that axis. A persistent tile is as long as the axis needs.
    width:    a tile's extent over the axes that nothing scans or reduces.
    warps:    warps in a block.
    vector:   the most elements that a thread moves in one access.
    radix:    children of a node in a split kernel's tree of totals.
    lead:     how many tiles a split kernel's totals run ahead of their use.
    prefetch: whether a looped kernel loads the next tile before it works on this one.
    registers: the most that a thread may use. Fewer let more blocks run at once, unless values spill.
    """

    kind: Kind | None = None
    tile: int | None = None
    width: int | None = None
    warps: int | None = None
    vector: int | None = None
    radix: int | None = None
    lead: int | None = None
    prefetch: bool | None = None
    registers: int | None = None

    def __repr__(self) -> str:
        return f"Schedule({', '.join(f'{name}={value!r}' for name, value in vars(self).items() if value is not None)})"

    def __post_init__(self) -> None:
        if self.kind not in (None, *KINDS):
            raise ArgumentError(f"a schedule's kind is one of {KINDS}, not {self.kind!r}")
        ranges = {"tile": (1, 1 << 16), "width": (1, 1 << 16), "warps": (1, 32), "vector": (1, 16), "radix": (2, 256)}
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and low <= value <= high and value.bit_count() == 1):
                raise ArgumentError(f"a schedule's {name} is a power of two from {low} to {high}, not {value!r}")
        if self.lead is not None and not (isinstance(self.lead, int) and self.lead >= 0):
            raise ArgumentError(f"a schedule's lead is a count of tiles, not {self.lead!r}")
        if self.registers is not None and not (isinstance(self.registers, int) and 32 <= self.registers <= 255):
            raise ArgumentError(f"a schedule's registers is a count from 32 to 255, not {self.registers!r}")
