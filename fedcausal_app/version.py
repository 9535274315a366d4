"""The package's version, also where Flower runs it from a bundle without installing it."""

VERSION = "0.3.0"
