"""Users' text, as records: decoded, and read in the format that its name gives."""
