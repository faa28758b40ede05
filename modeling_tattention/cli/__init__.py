"""The command: parsing and printing, with a file for each subcommand.

Importing `modeling_tattention` loads torch and transformers, which takes seconds. So that help and usage errors come at
once, this folder is also installed as `tattention_cli`, which is where the command starts. At their top, its files
import only the standard library and, relatively, each other.
"""
