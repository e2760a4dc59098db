"""Opacus under gossip: each node clips, adds noise and keeps accounts by itself, before it sends anything."""
