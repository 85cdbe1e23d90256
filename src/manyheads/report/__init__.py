"""Plain data to one HTML file, tables and plots."""
