"""The offline page: its data, its template and its assets."""
