"""A report for a terminal, as Markdown or as HTML, and the drawing that the console shares."""
