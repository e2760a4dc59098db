"""Train a background model in the gaps that a distributed job leaves."""
