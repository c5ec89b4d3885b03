"""How a device's memory is divided, and what this install can run, worked out without torch."""
