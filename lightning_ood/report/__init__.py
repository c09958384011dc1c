"""Tables, pictures and HTML from the files in run directories."""
