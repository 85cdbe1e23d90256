"""How much each head matters, one method a module."""
