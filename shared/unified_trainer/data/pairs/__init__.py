"""Preference pairs: from records to two documents each, and from those to rows."""
