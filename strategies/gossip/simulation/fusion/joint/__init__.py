"""The back end for a step that only computes: it runs once for a whole group, so that no node needs a turn."""
