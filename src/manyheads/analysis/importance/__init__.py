"""How much each head matters. Each module is a method, and `registry` lists them all."""
