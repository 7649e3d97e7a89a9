"""Builds candidate files and measures them against a goal."""
