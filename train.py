"""`python train.py ARGS` is `sparsefly train ARGS`. Add --help for the agents and tasks."""

import sys

from sparsefly.training import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
