"""`python -m gaudi_spec` is the `gaudi-spec` command."""

from gaudi_spec.cli import run_program

if __name__ == "__main__":
    run_program()
