"""Plans a graph as fused kernels over flat buffers, for any code generator.

`pipeline` prepares the graph. `storage` chooses what is held in memory and `layout` how;
`planning` makes a piece of work for each such value, joins pieces into groups and places the
temporaries; `closing` makes shareable kernels of the groups. `kernels` describes the result.
"""
