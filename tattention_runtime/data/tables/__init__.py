"""Rows and columns, from each format of table."""
