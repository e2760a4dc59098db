"""A project's own LightningCLI. Every litflock class can be named in its YAML: see own_cli.yaml beside this file.

python -m litflock.scripts.examples.own_cli fit --config scripts/examples/own_cli.yaml
"""

from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI()
