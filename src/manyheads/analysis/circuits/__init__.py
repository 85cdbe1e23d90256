"""What heads read and write, from their weights, and how they feed one another."""
