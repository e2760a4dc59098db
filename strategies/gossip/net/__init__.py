"""All that leaves a site: one channel, who is present, sums over a graph, and the count of bytes."""
