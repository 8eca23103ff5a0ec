"""A load tester for subscription fan-out: a client of real workers."""
