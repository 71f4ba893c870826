"""Users' files and the log: reading text, writing safely, and keeping secrets out."""
