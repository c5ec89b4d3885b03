"""Reports: each is described once, then rendered for the terminal, as Markdown or as HTML."""
