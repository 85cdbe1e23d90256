"""Results as short tables and sentences, for a terminal or a notebook. Each reads its result's JSON."""
