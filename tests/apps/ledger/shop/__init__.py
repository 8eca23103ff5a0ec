"""The application that the recipes in docs/jobs.md assume. Its orders are in the SQLite file named by $LEDGER."""
