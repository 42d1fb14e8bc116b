"""Follows the step's Python, one instruction at a time, to learn what it reads and writes.

CPython runs the code as always. Before each instruction that could touch an object from outside the
step, the tracer looks at the operands on the frame's stack, and may replace them. So a read is
noted, a write goes to a private copy, and a call with any other effect is refused before it is
made. A capture therefore changes nothing that another thread could see, and can be abandoned at
any point.

    stack, instructions, events    the means: operands, stack depths, and being called back
    code_kinds                     which code is followed
    history, outer, state          the record of what was read and written
    containers, attributes         Python's protocols, in terms of that record
    lookalikes, natives, calls     functions written in C
    tracer                         a handler for each instruction
"""
