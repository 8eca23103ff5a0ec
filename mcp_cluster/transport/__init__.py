"""HTTP, stdio, bearer tokens and the older protocol revisions."""
