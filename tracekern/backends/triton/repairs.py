"""Steers around faults in Triton's own code generation, most of them in 3.6, by editing its intermediate forms."""

import json
import re
from functools import partial
from itertools import groupby

from tracekern.schedule.plan import WARP

_BYTE_CONVERSION = re.compile(
    r"%(\S+) = ttg\.convert_layout (\S+) : tensor<([\dx]+)x(i8|i1), (.*?)> -> tensor<[\dx]+xi[18], (.*?)> loc\(.*"
)
_FOLD = re.compile(
    r'(?P<name>%\S+) = "tt\.(?P<op>reduce|scan)"\((?P<operands>[^)]*)\)(?P<body> <\{axis = (?P<axis>\d+) [^}]*\}>'
    r" \(\{.*?\}\)) : \((?P<types>[^\n]*?)\) -> \(?(?P<results>[^\n]*?)\)? loc\([^\n]*",
    re.DOTALL,
)
_TYPE = re.compile(r"tensor<(?P<shape>(?:\d+x)+)(?P<dtype>\w+), (?P<layout>#\w+|#ttg\.slice<\{.*?(?:\}>)+)>|\w+")


def without_hints_on_scalars(ttir: str) -> str:
    """Where a tile of pointers turns out to be one pointer, Triton keeps the tile's hints, and then fails on them."""
    return re.sub(r"\{tt\.contiguity = [^}]*\} (?=: !tt\.ptr)", "", ttir)


def with_folds_in_safe_layouts(ttgir: str, warps: int) -> str:
    return _FOLD.sub(partial(_in_safe_layout, ttgir, warps), ttgir)


def with_bytes_moved_as_words(ttgir: str, ptx: str) -> str:
    """Bytes that Triton packs into a word and shuffles between lanes can end up in the wrong place."""
    return _BYTE_CONVERSION.sub(_in_words, ttgir) if "shfl.sync.idx" in ptx and "prmt" in ptx else ttgir


def without_promises_on_vectors(llir: str) -> str:
    """LLVM packs a short vector into one integer, where an unused lane that breaks a promise spoils its neighbour."""
    return re.sub(r"\b(?:(?:nuw|nsw|exact|disjoint|nneg) )+(?=<\d+ x i)", "", llir)


def _in_words(match: re.Match[str]) -> str:
    result, operand, shape, dtype, source, target = match.groups()
    before, after = (f"tensor<{shape}xi32, {layout}>" for layout in (source, target))
    return (
        f"%wide_{result} = arith.extui {operand} : tensor<{shape}x{dtype}, {source}> to {before}\n"
        f"%moved_{result} = ttg.convert_layout %wide_{result} : {before} -> {after}\n"
        f"%{result} = arith.trunci %moved_{result} : {after} to tensor<{shape}x{dtype}, {target}>"
    )


def _is_scattered(ttgir: str, layout: str, axis: int) -> bool:
    """A reduction assumes that the bits of a thread's id that belong to one dim are side by side."""
    for dropped in map(int, re.findall(r"dim = (\d+)", layout)):
        axis += dropped <= axis
    alias = re.findall(r"#\w+", layout)[-1]
    linear = re.search(rf"^{alias} = #ttg\.linear<.* lane = (.*), warp = (.*), block", ttgir, re.MULTILINE)
    if linear is None:
        return False
    lanes, warps = (json.loads(bases) for bases in linear.groups())

    def has_gaps(bases: list[list[int]], dim: int) -> bool:
        return sum(moves for moves, _ in groupby(basis[dim] != 0 for basis in bases)) > 1

    if not any(basis[axis] for basis in warps):
        return has_gaps(lanes, axis)
    return any(has_gaps(bases, dim) for bases in (lanes, warps) for dim in range(len(lanes[0])))


def _has_copies(ttgir: str, layout: str, shape: list[int]) -> bool:
    """A scan assumes that a thread holds no element twice, and that lanes hold copies only after all others."""
    blocked = re.search(rf"^{re.escape(layout)} = #ttg\.blocked<(.*)>", ttgir, re.MULTILINE)
    if blocked is None:  # which 3.6 never scans
        return False
    runs, lanes, _, order = map(json.loads, re.findall(r"\[.*?\]", blocked[1]))
    if any(run > side for run, side in zip(runs, shape)):
        return True
    return any(runs[dim] * lanes[dim] > shape[dim] for dim in [dim for dim in order if lanes[dim] > 1][:-1])


def _plain_layout(shape: list[int], warps: int) -> str:
    """Lanes, then warps, go to the last dims first. Those left over hold copies."""
    counts = []
    for left in (WARP, warps):
        shares: list[int] = []
        for side in reversed(shape[1:]):
            shares.insert(0, min(side, left))
            left //= shares[0]
        counts.append([left, *shares])
        shape = [max(1, side // share) for side, share in zip(shape, counts[-1])]
    threads = f"sizePerThread = {[1] * len(shape)}, threadsPerWarp = {counts[0]}, warpsPerCTA = {counts[1]}"
    return f"#ttg.blocked<{{{threads}, order = {[*reversed(range(len(shape)))]}}}>"


def _in_safe_layout(ttgir: str, warps: int, fold: re.Match[str]) -> str:
    """Moves a fold into a plain layout, and its results back, in a region that takes the fold's name."""
    axis, operands, is_scan = int(fold["axis"]), fold["operands"].split(", "), fold["op"] == "scan"
    types, results = (list(_TYPE.finditer(fold[part])) for part in ("types", "results"))
    shape, given = [int(side) for side in types[0]["shape"].split("x")[:-1]], types[0]["layout"]
    if not (_has_copies(ttgir, given, shape) if is_scan else _is_scattered(ttgir, given, axis)):
        return fold[0]
    layout = _plain_layout(shape, warps)
    folded = layout if is_scan else f"#ttg.slice<{{dim = {axis}, parent = {layout}}}>"
    plain = [f"tensor<{each['shape']}{each['dtype']}, {layout}>" for each in types]
    totals = [f"tensor<{each['shape']}{each['dtype']}, {folded}>" if each["shape"] else each[0] for each in results]
    before, after, yielded = [], [], []
    for n, (operand, result) in enumerate(zip(operands, results)):
        before.append(f"%plain.{n} = ttg.convert_layout {operand} : {types[n][0]} -> {plain[n]}")
        if result["shape"]:
            after.append(f"%back.{n} = ttg.convert_layout %folded.all#{n} : {totals[n]} -> {result[0]}")
        yielded.append(f"%back.{n}" if result["shape"] else f"%folded.all#{n}")
    moved = ", ".join(f"%plain.{n}" for n in range(len(operands)))
    signature = f"({', '.join(plain)}) -> ({', '.join(totals)})"
    op = f'%folded.all:{len(operands)} = "tt.{fold["op"]}"({moved}){fold["body"]} : {signature}'
    header = f"{fold['name']} = scf.execute_region -> ({fold['results']}) {{"
    return "\n".join([header, *before, op, *after, f"scf.yield {', '.join(yielded)} : {fold['results']}", "}"])
