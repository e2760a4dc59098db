"""`auto:budget=` beside pooled training, and beside its rivals on throttled links."""
