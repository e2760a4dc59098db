"""Install the top-level folders as ``litflock.*``, so that they never collide with a user's own ``callbacks/``."""

from setuptools import find_packages, setup

FOLDERS = ["callbacks", "common", "datamodules", "lit_models", "scripts", "strategies"]

setup(
    packages=[
        "litflock",
        *(f"litflock.{folder}" for folder in FOLDERS),
        *(f"litflock.{folder}.{package}" for folder in FOLDERS for package in find_packages(folder)),
    ],
    package_dir={"litflock": "litflock", **{f"litflock.{folder}": folder for folder in FOLDERS}},
    package_data={"": ["py.typed", "*.yaml", "*/*.yaml", "*.html", "*.c"]},
)
