"""Fills in what a config leaves to its model, its tokenizer, its data and its device."""
