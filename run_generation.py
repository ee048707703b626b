#!/usr/bin/env python
"""Generate text with assisted decoding. Takes the flags of optimum-habana's script of this name; see --help."""

import sys

from gaudi_spec.cli import run_program

if __name__ == "__main__":
    run_program(sys.argv[1:], command="generate")
