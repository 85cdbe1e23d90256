"""The places in a text where a head matters most: measured for one head, or estimated for all at once."""
