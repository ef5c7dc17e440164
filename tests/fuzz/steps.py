"""The lines that a random program is made of. Each step takes the draft and an operand, and returns a value."""

from dataclasses import dataclass
from math import prod

import torch
from cases import PRIME

from fuzz.draft import Rejected, Value

LONGEST_LOOP, LONGEST_DIFFERENTIATED_LOOP = 20_100, 1100  # that the reference has time for


def _exact(x):
    if not x.is_exact:
        raise Rejected
    return x


def _cast(draft, x, dtype):
    """PyTorch leaves it undefined what a float becomes in an int that cannot hold it."""
    if x.dtype == dtype:
        return x
    if x.dtype.is_floating_point and not dtype.is_floating_point:
        return draft.expression(f"({_exact(x)} % 101).nan_to_num().to({dtype})", 101)
    return draft.expression(f"{x}.to({dtype})", x.bound, x.is_exact)


def _at(dim, index):
    return f"[{':, ' * dim}{index}]"


def _keywords(**options):
    return "".join(f", {name}={value}" for name, value in options.items() if value)


def _other_sizes(x, dim):
    return x.sizes[:dim] + x.sizes[dim + 1 :]


def _indices(draft, sizes, among, may_wrap=False):
    dtype = draft.choose(torch.int64, torch.int32) if may_wrap else torch.int64
    return draft.input(sizes, dtype, -min(among) * may_wrap, [size - 1 for size in among])


# Pointwise


def arithmetic(draft, x):
    y = draft.partner(x)
    op = draft.choose("+", "-", "*")
    return draft.expression(f"{x} {op} {y}", x.bound * y.bound if op == "*" else x.bound + y.bound, x.is_exact)


def outer_product(draft, x):
    """A new dim, as for the states of a selective scan."""
    dim, sizes = draft.choose(*range(x.ndim + 1)), [draft.choose(size, (1,) * draft.calls) for size in x.sizes]
    y = draft.input([*sizes[:dim], draft.size(draft.choose(3, 2, 4, 16)), *sizes[dim:]], x.dtype)
    return draft.expression(f"{x}.unsqueeze({dim}) * {y}", x.bound * y.bound, x.is_exact)


def scaled(draft, x):
    factor = draft.number() if draft.chance(0.4) else draft.choose(2, -3)
    return draft.expression(f"{x} * {factor} + 1", 3 * x.bound + 1, x.is_exact)


def piecewise(draft, x):
    quotient = "{x}.detach() // 3"  # which has no derivative
    text = draft.choose("{x}.abs()", "{x}.relu()", "{x}.clamp(-2, 3)", "{x} % 5", quotient, "{x} > 0", "~{x}")
    return draft.expression(text.format(x=_exact(x)), x.bound + 5)


def choice(draft, x):
    y = draft.partner(_exact(x))
    text = draft.choose(
        "torch.maximum({x}, {y})",
        "torch.minimum({x}, {y})",
        "torch.where({y} > 0, {x}, {y})",
        "{x}.masked_fill({y} == 1, 1)",
        "{x} <= {y}",
        "{x} ^ {y}",
    )
    return draft.expression(text.format(x=x, y=y), 2 * max(x.bound, y.bound) + 1)


def cast(draft, x):
    return _cast(draft, x, draft.dtype())


def positions(draft, x):
    dim = draft.dim(x)
    ramp = f"torch.arange({x}.shape[{dim}], device={x}.device)" + "[:, None]" * (dim < x.ndim - 1)
    text = draft.choose(f"{x} + {ramp}" + "[..., None]" * (x.ndim - dim - 2), f"{x}.tril(1)", f"{x}.triu()")
    return draft.expression(text, x.bound + x.length(dim), x.is_exact)


def rounded(draft, x):
    """Ops whose results are not whole numbers."""
    dim = draft.dim(x)
    if draft.is_spoiled or min(x.sizes[dim]) < 2 or (x.bound > 16 and not x.is_exact):
        raise Rejected
    x = x if x.dtype in (torch.float32, torch.float64) else _cast(draft, x, torch.float32)
    x = x if x.bound <= 16 else draft.expression(f"({x} % 7)", 7)
    text, bound = draft.choose(
        (f"{x}.sigmoid()", 1),
        (f"({x} / 4).exp()", 55),
        (f"{x}.mean({dim}, keepdim={draft.chance(0.5)})", 16),
        (f"{x}.softmax({dim})", 1),
        (f"{x}.log_softmax({dim})", 44),
        (f"{x}.logsumexp({dim})", 28),
        (f"{x}.logcumsumexp({dim})", 28),
        (f"{x}.var({dim}, keepdim=True)", 512),
    )
    return draft.expression(text, bound, is_exact=False)


# Views


def view(draft, x):
    dim = draft.dim(x)
    other, step = draft.choose(*range(x.ndim)), draft.choose(1, 2, 3, 16)
    text = draft.choose(
        f"{x}.flip({dim})",
        f"{x}.transpose({dim}, {dim - 1})" if x.ndim > 1 else x.text,
        f"{x}.movedim({dim}, {dim - 1}).contiguous()",
        x.text + _at(dim, draft.choose("1:", ":-1", "::2", "1::3", "4:-4", "16:", "-5:", ":8")),
        x.text + _at(dim, draft.choose(-1, 0, 2, "-1:")),
        f"{x}.flatten({other}, {other + 1})",
        f"{x}.flatten()",
        f"{x}.unflatten({dim}, {draft.choose((-1, 2), (2, -1), (-1, 16), (3, -1), (-1, 5))})",
        f"{x}.reshape({x}.shape[::-1])",
        f"{x}.unsqueeze({other}).expand(*{x}.shape[:{other}], 3, *{x}.shape[{other}:])",
        f"{x}.roll({draft.choose(1, -1, 5, 16)}, {dim})",
        f"{x}.repeat({[1 + (each == dim) for each in range(x.ndim)]})",
        f"{x}.unfold({dim}, {draft.choose(2, 4)}, {step})",
        f"{x}.diagonal({draft.choose(0, 1)}, {dim}, {other - 1})",
        f"{x}.flip({dim}, {other - 1})",
    )
    return draft.expression(text, x.bound, x.is_exact)


def shifted(draft, x):
    """Neighbours along a dim, as around a scan's state."""
    dim = draft.dim(x)
    pads = (0, 0) * (x.ndim - 1 - dim) + draft.choose((1, -1), (-1, 1), (1, 0), (0, 1), (2, 3), (-2, 2), (16, 0))
    first, last, head, tail = (x.text + _at(dim, index) for index in (":1", "-1:", ":-1", "1:"))
    text = draft.choose(
        f"F.pad({x}, {pads}, value=1)",
        f"{x} - F.pad({x}, {pads})",
        f"torch.cat([{first}, {head}], {dim})",
        f"torch.cat([{tail}, torch.ones_like({last})], {dim})",
        f"{tail} - {head}",
        f"{x} - {last}",
        f"{x} + {x}.flip({dim})",
    )
    return draft.expression(text, 2 * x.bound + 1, x.is_exact)


def joined(draft, x):
    y, dim = draft.partner(x), draft.dim(x)
    text = draft.choose(
        f"torch.cat([{x}, {y}], {dim})",
        f"torch.cat([{y}{_at(dim, ':3')}, {x}], {dim})",
        f"torch.stack([{x}, {y}], {draft.choose(0, -1)})",
        f"{x}.clone().slice_scatter({y}{_at(dim, '1::2')}, {dim}, 1, None, 2)" if y.dtype == x.dtype else x.text,
    )
    return draft.expression(text, max(x.bound, y.bound), x.is_exact)


def gathered(draft, x):
    dim, count = draft.dim(x), draft.size(draft.choose(5, 1, 32, 37))
    if draft.chance(0.5):
        index = _indices(draft, [count if each == dim else size for each, size in enumerate(x.sizes)], x.sizes[dim])
        return draft.expression(f"{x}.gather({dim}, {index})", x.bound, x.is_exact)
    index = _indices(draft, [count], x.sizes[dim], may_wrap=True)
    return draft.expression(x.text + _at(dim, index), x.bound, x.is_exact)


# Scans and reductions


@dataclass
class Fold:
    """A combine with its leaves. `result` is what to take of its state, which is shaped and typed like `like`."""

    combine: str
    leaves: list[Value | str]
    like: Value
    bound: float
    result: str = ""
    element_ndim: int = 0

    @property
    def xs(self):
        return self.tree(self.leaves)

    def tree(self, texts):
        return str(texts[0]) if len(texts) == 1 else f"({', '.join(map(str, texts))})"

    def init(self, draft, dim):
        if self.element_ndim:
            return f"torch.eye(2, dtype=torch.int32, device={self.like}.device)"
        if self.like.dtype == torch.bool:
            return self.tree(["True"] * len(self.leaves))
        last = draft.input(_other_sizes(self.like, dim), self.like.dtype, 0, 4) if draft.chance(0.5) else 2
        return self.tree([*["1"] * (len(self.leaves) - 1), last])


def _signs(draft, x):
    return draft.input(draft.broadcasting(x.sizes), x.dtype if x.dtype.is_signed else torch.int8, -1, 1, "signs")


def _int_maps(draft, x, is_costly=True):
    """No factor is zero, which would hide all before it. A costly combine is its program's only one."""
    if draft.has_gradients or (is_costly and any("tk." in line for line in draft.lines.values())):
        raise Rejected
    return draft.input(draft.broadcasting(x.sizes), torch.int32, 1, PRIME - 1), _cast(draft, _exact(x), torch.int32)


def _wrapping(draft, x, dim):
    """Affine maps modulo 2^32, with odd factors."""
    a, b = _int_maps(draft, x, is_costly=False)
    return Fold("affine", [f"{a} | 1", b], b, 2**31, "[1]")


def _modular(draft, x, dim):
    a, b = _int_maps(draft, x)
    return Fold("modular", [a, f"{b} % PRIME"], b, PRIME, "[1]")


def _unpacked_matrices(draft, x, dim):
    a, b = _int_maps(draft, x)
    # The number makes the leaves int64, and maps that wrap at two widths would not be associative.
    result = f"[{draft.choose(0, 1, 3)}].to({b.dtype})"
    return Fold("matmul_2x2", [f"{a} * {b} + 1", a, b, 1], b, 2**31, result)


def _matrices(draft, x, dim):
    a, b = _int_maps(draft, x)
    return Fold("matrix_product", [f"matrices({a}, {b})"], b, 2**31, "[..., 1, 0]", element_ndim=2)


def _total(draft, x, dim):
    if x.dtype == torch.bool:
        raise Rejected
    x = draft.summable(x, x.length(dim) + 1)
    return x, (x.bound + 4) * (x.length(dim) + 1)


def _affine(draft, x, dim):
    x, bound = _total(draft, x, dim)
    a = _signs(draft, x)
    return Fold("affine", [a, x], draft.expression(f"({a} * {x})", x.bound, x.is_exact), bound, "[1]")


def _rotations(draft, x, dim):
    x, bound = _total(draft, x, dim)
    if draft.is_spoiled or x.dtype not in (torch.float32, torch.float64):
        raise Rejected
    return Fold("affine", [f"{_signs(draft, x)} * 1j", x], x, bound, f"[1].{draft.choose('real', 'imag')}")


def _max_plus(draft, x, dim):
    x, bound = _total(draft, _exact(x), dim)
    if not x.dtype.is_floating_point:  # sums that wrap would not be associative
        raise Rejected
    return Fold("max_plus", [_signs(draft, x), x], x, bound, "[1]")


def _sum(draft, x, dim):
    x, bound = _total(draft, x, dim)
    # The reference adds up a captured tensor's gradient step by step in its own dtype, where a half stops growing.
    is_wide = x.dtype.itemsize > 2
    toll = f" + {draft.input(_other_sizes(x, dim), x.dtype, differentiable=is_wide)}" if draft.chance(0.5) else ""
    return Fold(f"lambda left, right: left + right{toll}", [x], x, bound)


def _selection(draft, x, dim):
    combine = draft.choose("torch.maximum", "torch.minimum", "last_nonzero", "lambda left, right: left")
    return Fold(combine, [_exact(x)], x, max(x.bound, 4))


def _peak(draft, x, dim):
    if draft.is_spoiled:
        raise Rejected
    label = draft.input(x.sizes, draft.dtype(), 0, 99)
    return Fold("peak", [_exact(x), label], label, 99, "[1]")


FOLDS = [_wrapping] * 7 + [_affine] * 6 + [_selection] * 2
FOLDS += [_modular, _sum, _peak, _max_plus, _rotations, _unpacked_matrices, _matrices]


def _fold(draft, x, dim, folds=FOLDS):
    if x.length(dim) > (LONGEST_DIFFERENTIATED_LOOP if draft.has_gradients else LONGEST_LOOP):
        raise Rejected
    return draft.choose(*folds)(draft, x, dim)


def scan(draft, x):
    fold = _fold(draft, x, dim := draft.dim(x))
    init = draft.chance(0.4) and fold.init(draft, dim)
    options = _keywords(
        reverse=draft.chance(0.4),
        init=init,
        exclusive=init and draft.chance(0.5),
        reset=draft.chance(0.2) and draft.input(draft.broadcasting(x.sizes), torch.bool, 0, 1, "rare"),
        element_ndim=fold.element_ndim,
    )
    text = f"tk.associative_scan({fold.combine}, {fold.xs}, {dim}{options}){fold.result}"
    return draft.expression(text, fold.bound, x.is_exact, like=fold.like.text)


def named_scan(draft, x):
    dim = draft.dim(x)
    if draft.chance(0.3):
        text = f"{_exact(x)}.{draft.choose('cummax', 'cummin')}({dim}).{draft.choose('values', 'indices')}"
        return draft.expression(text, max(x.bound, x.length(dim)))
    name, bound = "cumsum", (x := draft.summable(x, x.length(dim))).bound * x.length(dim)
    if draft.chance(0.15):
        name, x, bound = "cumprod", draft.expression(f"({_signs(draft, _exact(x))} * (1 - 2 * ({x} > 0)))", 1), 1
    options = x.length(dim) <= LONGEST_LOOP and _keywords(reverse=draft.chance(0.4), exclusive=draft.chance(0.3))
    plain = f"{x}.{name}({dim})"
    return draft.expression(f"tk.{name}({x}, {dim}{options})" if options else plain, bound, x.is_exact, like=plain)


def reduction(draft, x):
    fold, keepdim = _fold(draft, x, dim := draft.dim(x)), draft.chance(0.5)
    init = (min(x.sizes[dim]) == 0 or draft.chance(0.3)) and fold.init(draft, dim)
    options = _keywords(keepdim=keepdim, init=init, element_ndim=fold.element_ndim)
    text = f"tk.reduce({fold.combine}, {fold.xs}, {dim}{options}){fold.result}"
    return draft.expression(
        text, fold.bound, x.is_exact, like=f"{fold.like}.sum({dim}, {keepdim}, dtype={fold.like.dtype})"
    )


def named_reduction(draft, x):
    dims, keepdim = [draft.dim(x)], _keywords(keepdim=draft.chance(0.5))
    name = draft.choose("sum", "sum", "sum", "amax", "amin", "argmax", "argmin", "max", "min", "any", "all")
    if name in ("sum", "amax") and draft.chance(0.3):
        dims = sorted({*dims, draft.choose(*range(x.ndim))})
    terms, which = prod(map(x.length, dims)), dims[0] if len(dims) == 1 else dims
    if name == "sum":
        x = draft.summable(x, terms)
        return draft.expression(f"{x}.sum({which}{keepdim})", x.bound * terms, x.is_exact)
    part = f".{draft.choose('values', 'indices')}" if name in ("max", "min") else ""
    return draft.expression(f"{_exact(x)}.{name}({which}{keepdim}){part}", max(x.bound, terms))


def in_tiles(draft, x):
    if x.ndim != 2 or min(map(min, x.sizes)) == 0 or draft.has_gradients:  # kernels have none for tiles
        raise Rejected
    x, dim = draft.summable(x, 64), draft.choose(0, 1)
    block = draft.choose((4, 10), (16, 32), (7, 64))
    if x.samples[0].numel() > 50 * prod(block):  # the reference runs each tile on its own
        raise Rejected
    body = draft.choose(
        f"{{0}}.cumsum({dim})", f"tk.cumsum({{0}}, {dim}, reverse=True)", f"{{0}} + {{0}}.sum({dim}, keepdim=True)"
    )
    text = f"tk.tile_map(lambda rows, columns: {body.format(f'{x}[rows, columns]')}, {x}.shape, block={block})"
    return draft.expression(text, x.bound * 65, x.is_exact, like=f"{x}.cumsum(0)")


# Segments and scatters


def _named(draft, x, dim):
    name, (x, bound) = draft.choose("sum", "sum", "max", "min", "mean"), _total(draft, _exact(x), dim)
    like = {"sum": f"{x}.cumsum(0)", "mean": f"({x} / 2)"}.get(name, x.text)
    return Fold(repr(name), [x], draft.expression(like, x.bound), bound)


def segments(draft, x):
    if (dim := draft.dim(x)) > 0:
        x = draft.expression(f"{x}.movedim({dim}, 0)", x.bound, x.is_exact)
    count, is_sorted = draft.choose(5, 1, 2, 40, 300), not draft.chance(0.2)
    pattern = draft.choose("sorted", "skewed", "blocks") if is_sorted else "even"
    ids = draft.input(x.sizes[:1], draft.choose(torch.int64, torch.int32), 0, count - 1, pattern)
    fold = _fold(draft, x, 0, FOLDS + [_named] * len(FOLDS))
    if fold.element_ndim:
        raise Rejected
    init = fold.combine not in ("'sum'", "'mean'") and fold.init(draft, 0)
    options = _keywords(init=init, sorted=not is_sorted and "False")
    text = f"tk.segment_reduce({fold.combine}, {fold.xs}, {ids}, {count}{options}){fold.result}"
    like = f"{fold.like}.new_zeros({count}, *{fold.like}.shape[1:])"
    return draft.expression(text, fold.bound, x.is_exact and fold.combine != "'mean'", like=like)


def scatter(draft, x):
    dim, places = draft.dim(x), draft.size(draft.choose(5, 1, 32))
    x, bound = _total(draft, _exact(x), dim)
    base = draft.input([places if each == dim else size for each, size in enumerate(x.sizes)], x.dtype)
    if draft.chance(0.5):
        index = _indices(draft, [x.sizes[dim]], places)
        name = draft.choose("index_add", "index_copy")
        return draft.expression(f"{base}.{name}({dim}, {index}, {x})", bound)
    name = draft.choose("sum", "amax", "amin")
    return draft.expression(f"{base}.scatter_reduce({dim}, {_indices(draft, x.sizes, places)}, {x}, {name!r})", bound)


# Each appears as often as it is wanted. Segments and scatters are rare, since each takes several kernels.
MAPS = (
    [arithmetic] * 5
    + [outer_product] * 3
    + [view] * 9
    + [shifted] * 3
    + [scaled, piecewise, choice, cast, joined, gathered] * 2
)
MAPS += [positions, rounded, rounded]
FOLDINGS = [scan] * 11 + [named_scan] * 5 + [named_reduction] * 6 + [reduction] * 3 + [segments] * 2
FOLDINGS += [scatter, in_tiles]
