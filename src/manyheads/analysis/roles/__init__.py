"""What heads do. Each module measures one role or a few, and `registry` lists them all."""
