"""Plans a graph as fused kernels over flat buffers, for any code generator.

`storage` chooses what is held in memory and `layout` how; `building` makes a piece of work for each
such value, `grouping` joins those, `closing` makes shareable kernels of them, and `memory` places
the temporaries. `kernels` describes the result.
"""
