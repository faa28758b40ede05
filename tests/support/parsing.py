"""Checks that a command line is accepted, without running the command."""

import argparse
import runpy
import sys

import pytest

from tests.support.jobs import ROOT


class ParsedError(Exception):
    """Stops a command once its arguments have been accepted."""


def assert_accepted(start):
    def parse_args(parser, arguments=None):
        parse(parser, arguments)
        raise ParsedError

    parse = argparse.ArgumentParser.parse_args
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_args)
        with pytest.raises(ParsedError):
            start()


def check_script(script, *arguments):
    """Benchmarks and studies take too long to run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, *arguments])
        patch.syspath_prepend((ROOT / script).parent)
        assert_accepted(lambda: runpy.run_path(str(ROOT / script), run_name="__main__"))
