"""Sizes at run time: one static graph that serves a range of sizes of its named dimensions.

Each value is held in an array that is large enough for the whole range, so all strides are static.
Its real elements fill a box in one corner, and the rest is padding, which may hold anything.
`padding` builds that graph, and `liveness` finds the work that kernels can then skip.
"""
