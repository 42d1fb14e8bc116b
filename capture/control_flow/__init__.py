"""Records torch's `cond`, `while_loop` and `scan` as nested graphs."""
