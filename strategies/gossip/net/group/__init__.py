"""The channel's end for a cluster: a `torch.distributed` process group, which lasts as long as all its members."""
