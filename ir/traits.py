"""What passes and back ends may assume about an op without knowing which op it is.

A trait is the set of the ops that have it, so `node.op in traits.VIEW` asks a value for one. An op
declares its traits where it is defined: `define(..., traits=[VIEW])`. Nothing else adds to a set.
"""

from __future__ import annotations

from typing import TypeAlias

Trait: TypeAlias = set[str]

LITERAL: Trait = set()
"""Has no operands, so its contents are known at compile time."""

MOVEMENT: Trait = set()
"""Does no arithmetic: each element of the result is a copy of an element of an operand."""
VIEW: Trait = set()
"""A movement of one operand that new strides can express. Declaring it implies `MOVEMENT`."""
KEEPS_AXES: Trait = set()
"""Only shifts elements along axes: each axis of the result is that same axis of the operands."""

ELEMENTWISE: Trait = set()
"""Each element of the result depends only on the operands' elements at the same index."""
CHEAP: Trait = set()
"""An elementwise op that costs about as much as an addition."""
COMMUTATIVE: Trait = set()
"""Its two operands can be swapped."""
DISCONTINUOUS: Trait = set()
"""Rounds or compares floats, so a rounding error in an operand can change the result entirely."""

CONVOLUTION: Trait = set()
"""A convolution or one of its gradients. It has the attributes `window` and `groups`."""
ATTENTION: Trait = set()
"""Attention or its gradient, with or without dropout. `operand_names` tells its operands apart."""

CONTROL_FLOW: Trait = set()
"""A branch or a loop. Its attributes hold the graphs that it runs."""

DEFERRED: Trait = set()
"""Exists only while sizes are named: `bind_dims` expands it, and no back end sees it."""
