"""The channel's end for sites and hosts that may fail, return and lag. docs/membership.md describes the protocol.

From the bottom: `wire` makes links, and only it knows sockets. `mesh` spreads each process's notice over them, and
`mail` carries messages along any path. `membership` turns the notices into agreed views, `member` waits on those,
`collectives` and `exchanges` are what a run sends, and `end` makes a `Channel` of it all.
"""
