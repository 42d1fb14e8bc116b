"""torch.distributed inside a step.

A compiled call sends what eager would have sent, in the same order. So the ranks need not agree on
when they capture, or on whether a step is whole, in pieces or eager. A capture sends nothing.
"""
