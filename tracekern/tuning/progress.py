"""The bar that shows how far a kernel's search has come."""

import sys

_WIDTH = 20


class Progress:
    def __init__(self, name: str) -> None:
        self._name, self._length = name, 0

    def show(self, share: float, text: str, end: str = "") -> None:
        line = f"tuning {self._name} [{'#' * int(_WIDTH * min(share, 1)):.<{_WIDTH}}] {text}"
        print(f"\r{line:{self._length}}", end=end, file=sys.stderr, flush=True)
        self._length = len(line)
