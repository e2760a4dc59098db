"""How long a run's messages would take on given links."""
