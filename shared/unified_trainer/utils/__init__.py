"""Small tools that know nothing of training: errors, atomic files, dtypes, seeds, signals, the platform."""
