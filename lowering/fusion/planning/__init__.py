"""The planner's stages: from a graph's values to pieces of work, groups of them, and memory."""
