"""The operators, one folder a family. Private: the public names are those of `regionops`."""
