"""Draws that follow from what they are for, and so are the same on any layout."""
