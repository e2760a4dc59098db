"""Many sites in one process: nodes that come and go, one optimizer call for all, fusion, and simulated faults."""
