"""Training on several devices: the ranks, the rows that each reads, and the launcher that starts them."""
