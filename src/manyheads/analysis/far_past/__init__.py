"""What each head's far past is worth: the cost of dropping it, and of keeping it in few bits."""
