"""The base class of all settings, the types of their fields, and the messages for a bad value."""
