"""A document for the terminal, as Markdown or as HTML."""
