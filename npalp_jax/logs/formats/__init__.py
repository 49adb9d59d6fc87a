"""One reader for each format. A reader names the columns, and makes no transitions."""
