"""Input connectors: files, directories, standard input and Wikipedia."""
