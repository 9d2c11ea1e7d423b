"""From records and texts to documents of token ids."""
