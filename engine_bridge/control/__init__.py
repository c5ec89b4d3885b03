"""The routes that watch and change an engine, whichever engine it is."""
