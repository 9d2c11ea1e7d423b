"""Checkpoints: their stored format, and the manager that saves, finds, resumes and prunes them."""
