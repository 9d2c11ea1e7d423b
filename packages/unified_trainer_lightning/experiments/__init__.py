"""From a table to a cross-validated comparison of neural and classical models."""

import logging

log = logging.getLogger("unified_trainer.experiments")
