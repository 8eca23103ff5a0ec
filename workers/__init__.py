"""An example application: a shop whose orders live in Redis, and move on as a background job works."""
