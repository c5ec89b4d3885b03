"""stepdeck's version, known also where only this package is mounted."""

VERSION = "0.1.0"
