"""The tools that exports are made for, each behind the same few questions."""
