"""Many copies of any network, run as one by `torch.vmap` over `torch.func.functional_call`."""
