"""Makes, keeps and stores the plans of a computation whose sizes change from call to call.

inputs ──> signature ──> Trace ───────────> Plan ──────────> CallSizes
           types, ranks  for all sizes that for a bucket     for these sizes
           0s and 1s     meet its guards    of sizes

Whoever knows the computation traces and plans it. What comes of that is data, so a later process can run it
from `store` with nothing but this package and the runtime.
"""
