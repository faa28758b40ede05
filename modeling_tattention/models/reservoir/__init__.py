"""The classifier of many small recurrent attention units."""
