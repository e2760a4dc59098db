"""Plain attributes, kept apart for each model that a process holds. Even one site has two, its own and the average."""
