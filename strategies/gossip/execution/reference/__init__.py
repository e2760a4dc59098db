"""BatchNorm with no exchange: every node takes its statistics from the same few rows of noise.

That is virtual batch normalization (Salimans et al., 2016), with a reference that holds nobody's data.
"""
