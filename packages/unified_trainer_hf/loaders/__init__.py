"""Batches from Hugging Face data sets, as NumPy arrays or through a torch `DataLoader`."""
