"""How a step is computed: as the user wrote it, or traced and with tuned kernels, which pay for a single node too."""
