"""Gets a run past its failures: the ledger, and what goes into it."""
