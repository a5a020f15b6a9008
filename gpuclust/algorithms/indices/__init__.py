"""The validity indices."""
