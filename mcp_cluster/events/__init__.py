"""From a publisher, across the bus, to a listener's mailbox. Never sees JSON-RPC."""
