"""Prefixes that need not be read again: who may have which, and where they are kept."""
