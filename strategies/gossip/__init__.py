"""Gossip training: N nodes on P processes, with no central server."""
