"""Action sets, parameters seen as units, populations of players, and the ledger."""
