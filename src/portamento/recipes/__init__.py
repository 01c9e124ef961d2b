"""Rules that turn one set of tensors into another, their inverses, and the ledger of what they did."""
