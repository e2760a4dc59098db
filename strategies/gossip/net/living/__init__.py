"""The channel's end for hosts that may fail, return and lag."""
