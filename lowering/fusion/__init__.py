"""Plans a graph as fused kernels over flat buffers, for any code generator.

`storage` chooses what is held in memory and `layout` how; `pieces` makes a loop for each such
value, `grouping` joins those, `closing` makes shareable kernels of them, and `memory` places the
temporaries. `kernels` describes the result.
"""
