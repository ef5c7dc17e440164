"""Steers around a fault in Triton's own code generation, by editing its intermediate form."""

import re

_BYTE_CONVERSION = re.compile(
    r"%(\S+) = ttg\.convert_layout (\S+) : tensor<([\dx]+)x(i8|i1), (.*?)> -> tensor<[\dx]+xi[18], (.*?)> loc\(.*"
)


def _in_words(match: re.Match[str]) -> str:
    result, operand, shape, dtype, source, target = match.groups()
    before, after = (f"tensor<{shape}xi32, {layout}>" for layout in (source, target))
    return (
        f"%wide_{result} = arith.extui {operand} : tensor<{shape}x{dtype}, {source}> to {before}\n"
        f"%moved_{result} = ttg.convert_layout %wide_{result} : {before} -> {after}\n"
        f"%{result} = arith.trunci %moved_{result} : {after} to tensor<{shape}x{dtype}, {target}>"
    )


def with_bytes_moved_as_words(ttgir: str, ptx: str) -> str | None:
    """Triton 3.6 can misplace bytes that it packs into a word and shuffles between lanes. None if it packs none."""
    if "shfl.sync.idx" not in ptx or "prmt" not in ptx:
        return None
    repaired, count = _BYTE_CONVERSION.subn(_in_words, ttgir)
    return repaired if count else None
