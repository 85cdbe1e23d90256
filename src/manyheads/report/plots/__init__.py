"""Results as matplotlib figures. matplotlib is slow to import, so import these where they are used."""
