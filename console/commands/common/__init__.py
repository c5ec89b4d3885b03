"""What commands share: flags, output and running a recipe."""
