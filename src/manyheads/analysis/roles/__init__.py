"""What heads do. Each module measures a few roles; `catalogue` names them all."""
