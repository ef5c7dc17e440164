"""What generated Triton kernels call. It uses only builtins, so that it also runs in the interpreter."""

# Triton grows a tuple with `+=`, which changes its type.
# mypy: disable-error-code=assignment

import triton
import triton.language as tl


@triton.jit
def _both(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left & right


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32, bitcast=True)


@triton.jit
def _xor(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left ^ right


@triton.jit
def _xor_two(a0: tl.tensor, b0: tl.tensor, a1: tl.tensor, b1: tl.tensor) -> tuple[tl.tensor, ...]:
    return a0 ^ a1, b0 ^ b1


@triton.jit
def _xor_three(
    a0: tl.tensor, b0: tl.tensor, c0: tl.tensor, a1: tl.tensor, b1: tl.tensor, c1: tl.tensor
) -> tuple[tl.tensor, ...]:
    return a0 ^ a1, b0 ^ b1, c0 ^ c1


@triton.jit
def _xor_along(bits: tl.tuple, axis: tl.constexpr, keep_dims: tl.constexpr) -> tl.tuple:
    """Takes several leaves at a time, as each reduction across warps has its own barriers."""
    if len(bits) == 1:
        results = (tl.reduce(bits[0], axis, _xor, keep_dims),)
    elif len(bits) == 2:
        results = tl.reduce(bits, axis, _xor_two, keep_dims)
    elif len(bits) == 3:
        results = tl.reduce(bits, axis, _xor_three, keep_dims)
    else:
        results = ()
        for first in tl.static_range(0, len(bits), 3):
            results += _xor_along(bits[first : first + 3], axis, keep_dims)
    return results


@triton.jit
def take(leaves: tl.tuple, is_wanted: tl.tensor, axis: tl.constexpr, keep_dims: tl.constexpr) -> tl.tuple:
    """The one wanted position along an axis. It goes by the bits: a sum of floats would lose -0.0."""
    masked, taken = (), ()
    for n in tl.static_range(len(leaves)):
        masked += (tl.where(is_wanted, _bits(leaves[n]), 0),)
    bits = _xor_along(masked, axis, keep_dims)
    for n in tl.static_range(len(leaves)):
        taken += (bits[n].to(leaves[n].dtype, bitcast=True),)
    return taken


@triton.constexpr_function
def _paired(shape: list[int], axis: int, distance: int) -> list[int]:
    sides = list(shape)
    return [*sides[:axis], sides[axis] // (2 * distance), 2, distance, *sides[axis + 1 :]]


@triton.jit
def exchange(leaves: tl.tuple, axis: tl.constexpr, distance: tl.constexpr) -> tl.tuple:
    """The values at `index ^ distance`. A gather along an axis would impose a layout, where a reduction doesn't."""
    pairs, others = (), ()
    for n in tl.static_range(len(leaves)):
        pairs += (tl.reshape(_bits(leaves[n]), _paired(leaves[n].shape, axis, distance)),)
    both = _xor_along(pairs, axis + 1, True)
    for n in tl.static_range(len(leaves)):
        others += (tl.reshape(pairs[n] ^ both[n], leaves[n].shape).to(leaves[n].dtype, bitcast=True),)
    return others


@triton.jit
def _move(x: tl.tensor, flipped: tl.constexpr, step: tl.constexpr) -> tl.tensor:
    sources = ((tl.arange(0, x.numel) ^ flipped) - step) & (x.numel - 1)
    return tl.reshape(tl.gather(tl.reshape(x, [x.numel]), sources, 0), x.shape)


@triton.jit
def move(leaves: tl.tuple, flipped: tl.constexpr, step: tl.constexpr = 0) -> tl.tuple:
    """The values at `(flat index ^ flipped) - step`. A flat gather is one trip through shared memory, in any layout."""
    moved = ()
    for n in tl.static_range(0, len(leaves), 2):
        if n + 1 < len(leaves) and leaves[n].dtype == leaves[n + 1].dtype:
            moved += tl.split(_move(tl.join(leaves[n], leaves[n + 1]), 2 * flipped, 2 * step))
        else:
            for m in tl.static_range(n, min(n + 2, len(leaves))):
                moved += (_move(leaves[m], flipped, step),)
    return moved


@triton.jit
def _last_two(
    second0: tl.tensor, last0: tl.tensor, has_two0: tl.tensor, second1: tl.tensor, last1: tl.tensor, has_two1: tl.tensor
) -> tuple[tl.tensor, ...]:
    return tl.where(has_two1 != 0, second1, last0), last1, has_two1 | 1


@triton.jit
def previous(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Each position's predecessor."""
    return tl.associative_scan((x, x, tl.full(x.shape, 0, tl.int32)), axis, _last_two)[0]


@triton.jit
def is_pending(words: tl.tensor) -> tl.tensor:
    """Whether any word lacks its ready flag."""
    return tl.reduce((words >> 32).to(tl.int32), None, _both) == 0


@triton.constexpr_function
def _access(instruction: str, bits: int) -> str:
    """PTX whose operands are a result, an address, a mask and a value."""
    operands = "[$1], $3" if instruction == "st" else "$0, [$1]"
    return f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b{bits} $0, $3; @p {instruction}.global.b{bits} {operands}; }}"


@triton.jit
def opaque(
    instruction: tl.constexpr, pointer: tl.tensor, mask: tl.tensor, value: tl.tensor, is_pure: tl.constexpr = False
) -> tl.tensor:
    """A load or store of 32 or 64 bits that Triton does not see as one. A masked load gives `value`."""
    bits: tl.constexpr = value.dtype.primitive_bitwidth
    constraints: tl.constexpr = "=&l,l,r,l" if bits == 64 else "=&r,l,r,r"
    operands = (pointer.to(tl.int64), mask.to(tl.int32), _bits(value))
    result = tl.inline_asm_elementwise(_access(instruction, bits), constraints, operands, operands[2].dtype, is_pure, 1)
    return result.to(value.dtype, bitcast=True)


@triton.jit
def zeros_like(x: tl.tensor) -> tl.tensor:
    return tl.full(x.shape, 0, x.dtype)


@triton.jit
def dot(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.dot(x, y, input_precision="ieee")


@triton.jit
def fast_exp2(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def rounded_to_float32(integer: tl.tensor) -> tl.tensor:
    """Without the sum, which costs nothing, a later cast to bfloat16 would skip this rounding."""
    return integer.to(tl.float32) + 0.0


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16)


@triton.jit
def from_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@triton.jit
def check(condition: tl.tensor, message: tl.constexpr) -> None:
    tl.device_assert(condition, message)
