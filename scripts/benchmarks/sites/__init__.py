"""Sites of a roster as processes on loopback: their speed, their memory, and what faults do to them."""
