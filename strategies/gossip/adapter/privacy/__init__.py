"""Opacus under gossip: each node clips, adds noise and keeps accounts by itself, before it sends anything."""

from litflock.strategies.gossip.adapter.privacy.opacus_parts import is_private

__all__ = ["is_private"]
