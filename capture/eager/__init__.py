"""Runs a step eagerly so that it can be compared with its graph: repeatably, and op by op."""
