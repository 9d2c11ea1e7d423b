"""From a source of batches to the arguments of a loss: limit, collate or bind, transform."""
