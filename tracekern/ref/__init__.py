"""Backends made of plain torch ops: the sequential oracle in `oracle`, and the portable one in `eager`."""
