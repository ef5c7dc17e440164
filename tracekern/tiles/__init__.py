"""Pure functions over tiles: `tile_map`, `tile_loop`, `load` and `scatter_add`.

`api` cuts each size into spans, and runs the body once for each. The reference has a span for every tile. A trace
has one span for them all (`tracing`), which `eager` maps over and `padding` turns into ordinary equations.
"""
