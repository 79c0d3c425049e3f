"""Prepares a source of any size: in pieces, which all cores of all ranks share, and which are cached one by one."""
