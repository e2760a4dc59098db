"""Opacus under gossip: each node clips, adds noise and keeps accounts by itself, before it sends anything."""

from litflock.strategies.gossip.adapter.privacy.opacus_parts import accountant_of, is_private

__all__ = ["accountant_of", "is_private"]
