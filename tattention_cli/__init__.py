"""The command: parsing and printing, with a file for each subcommand.

So that help and usage errors come at once, these files import at their top only the standard library and each other.
"""
