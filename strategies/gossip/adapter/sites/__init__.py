"""What a site of a roster does otherwise than a process of a cluster: it has its own data, files and hours."""
