"""Tables from the files in run directories."""
