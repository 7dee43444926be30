"""A reader for each family of file formats, and the table parsing that they share."""
