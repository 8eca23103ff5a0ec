"""One running worker: the wiring of its parts, its start and its drain."""
