"""From a request to its result, whatever the transport."""
