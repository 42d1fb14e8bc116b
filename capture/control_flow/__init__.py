"""Records `torch.cond` and `torch.while_loop` as nested graphs."""
