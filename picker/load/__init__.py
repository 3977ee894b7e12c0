"""The ledger of tokens in flight, and the prefix index."""
