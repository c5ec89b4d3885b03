"""`python -P -m console`: how stepdeck starts its own commands as child processes."""

from console.cli import main

main()
