# ruff: noqa: PTH109, PTH120
# Python has loaded these two already, so the current folder cannot supply them, as it could `pathlib`.
import os
import sys

if __name__ == "__main__":
    # `python -m` has put the current folder first on the path. `cli` puts it back for the commands that need it.
    is_first = sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__))
    if is_first:
        del sys.path[0]

    from medtrain.cli import main

    main(own_modules_first=is_first)
