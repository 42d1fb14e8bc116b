"""Rewrites that more than one kernel language uses, for ops that the planner has no kernel for."""
