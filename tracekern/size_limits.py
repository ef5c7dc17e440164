"""How large a call may be. Past these sizes, compiling would take too long to be of use."""

from tracekern.errors import UnsupportedError

MAX_LEAVES = 256
MAX_RANK = 32
MAX_OPS = 10_000


class TooLargeError(UnsupportedError):
    """A call passes one of these limits."""


def check_leaf_count(count: int) -> None:
    if count > MAX_LEAVES:
        raise TooLargeError(
            f"xs has {count} leaves, and the limit is {MAX_LEAVES}: stack those that are combined alike into one tensor"
        )


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise TooLargeError(f"a tensor has {rank} dims, and the limit is {MAX_RANK}: flatten some of them")


def check_op_count(count: int) -> None:
    if count > MAX_OPS:
        raise TooLargeError(
            f"the function runs more than {MAX_OPS} ops, which is the limit. Tracing unrolls Python's loops: "
            "write a long one as `tk.associative_scan` or `tk.tile_loop`, or jit only its body"
        )
