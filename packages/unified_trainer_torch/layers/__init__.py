"""A native module for each kind of layer in `models.specs`, and the builder that makes a model of them."""
