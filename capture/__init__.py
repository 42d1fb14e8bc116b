"""PyTorch in, graph out. This layer alone knows ATen, type promotion and aliasing.

From the bottom up. Each part imports only those before it:

    recording     the graph being built; `context` says which one this thread is in
    binding       ties a finished graph to live Python objects, on every call
    scalars       symbolic Python numbers
    shapes        the type, shape and strides of each op's result
    tensors       the tensors that user code sees, and their memory
    tracing       follows the step's Python: what it reads, writes and calls
    distributed   collectives, and DistributedDataParallel
    tracking      state outside tensor memory: objects, gradients, optimizers, generators
    rules         the meaning of each ATen op in the IR
    dispatch      intercepts ATen calls and picks their rule
    control_flow  torch.cond, torch.while_loop and scan
    patches       intercepts all that is not an ATen call
    work          counts the FLOPs of a call that is partly eager
    session       joins these for one capture, and starts and stops it
    autodiff      the backward pass of a compiled call
    assemble      turns a finished session into a graph with its guards and effects
    sized_slots   gives named sizes to what a step finds in objects
    function, scope, dynamic, export    the entry points
"""
